"""Looking after the store as a whole: verify, rebuild, backup, purge and migration."""
