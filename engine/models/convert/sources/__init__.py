"""The kinds of file that a model is converted from. Each yields a Source: the same description and tensors."""
