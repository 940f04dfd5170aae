"""The only code that knows NATS: subjects, codec, blobs, journal and mailboxes."""
