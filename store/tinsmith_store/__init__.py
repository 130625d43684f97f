"""What the service and the workers share: tables, the journal, blobs, and the messages between them."""
