"""One small reader for each format of labels.

Each module has a NAME for messages, `recognises(source)`, and `read(source)`, which gives the marks
on each photo that the file covers.
"""
