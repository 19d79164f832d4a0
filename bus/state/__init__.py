"""ACMI's entities: documents, timelines, chains and their keys."""
