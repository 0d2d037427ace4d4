"""The benchmark of collections, and the documents that it searches."""
