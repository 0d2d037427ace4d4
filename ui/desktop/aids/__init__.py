"""What a reply can use besides the model: the collections of documents, and the tool servers."""
