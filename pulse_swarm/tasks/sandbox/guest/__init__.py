"""The code that is built into the WebAssembly component and runs inside it. Never import it elsewhere."""
