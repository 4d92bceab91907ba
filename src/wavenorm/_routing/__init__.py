"""The one path of release 0.1.0 that its pickled graphs import. Nothing new goes here."""
