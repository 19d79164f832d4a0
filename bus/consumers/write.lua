#!lua flags=allow-oom
-- Run one command, even on a full Redis. KEYS: its key. ARGV: its name, then its arguments.
return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))
