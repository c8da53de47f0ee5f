"""The options of `collect`, each declared once. Nothing here is slow to import."""
