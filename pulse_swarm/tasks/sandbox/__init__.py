"""Python in WebAssembly, with no files, clock or network, for programs that nobody trusts."""
