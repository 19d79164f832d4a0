#!lua flags=allow-oom
-- Store a segment in a damaged stretch of the archive.
-- KEYS: lock, catalog, the segment, then its pages of stamps.
-- ARGV: holder, the first and last position still to mend, then what `store_segment` takes.
redis.call('ZREMRANGEBYSCORE', KEYS[2], ARGV[2], ARGV[3])
store_segment(KEYS[2], 3, 4)
