"""Arrays in, arrays out. Imports nothing else from rljax."""
