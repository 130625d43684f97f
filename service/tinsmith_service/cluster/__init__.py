"""Cluster mode's side of the service: an API replica, its view of the workers, and housekeeping under Celery beat."""
