"""What every other part needs: errors, files, downloads, settings and paths."""
