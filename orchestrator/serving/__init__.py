"""Serves a run's model over HTTP, with FastAPI and Uvicorn."""
