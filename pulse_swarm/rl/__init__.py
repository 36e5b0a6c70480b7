"""Generation and GRPO. Importing the package itself loads neither torch nor transformers."""
