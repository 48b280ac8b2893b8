"""Functions of many contractions, compiled whole."""
