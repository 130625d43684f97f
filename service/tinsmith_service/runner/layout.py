"""The files in an attempt's folder, which is its child's working directory."""

REQUEST = "request.binpb"
DATA = "data"
FOLDER = "folder.zip"
"""The recipe's folder at its last save."""
