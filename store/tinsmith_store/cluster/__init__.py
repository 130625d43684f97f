"""What the processes of a cluster share beside the tables: finding their services, Celery's queues, and Redis."""
