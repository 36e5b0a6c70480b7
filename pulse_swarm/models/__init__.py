"""Finding, loading and prompting a model. Importing the package itself loads neither torch nor transformers."""
