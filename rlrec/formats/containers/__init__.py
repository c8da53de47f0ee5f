"""Opening a file, a table or a folder of files as arrays by name, whatever they mean."""
