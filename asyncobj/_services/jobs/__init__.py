"""`share`, `map` and `imap`: three fronts of one scheduler."""
