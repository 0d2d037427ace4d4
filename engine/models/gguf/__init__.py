"""Find GGUF files and read their headers. Nothing here needs numpy, so listing them is quick."""
