#!lua flags=allow-oom
-- Run one command for the holder of the custody lock, even on a full Redis.
-- KEYS: lock, the command's key. ARGV: holder, command, its arguments.
return redis.call(ARGV[2], KEYS[2], unpack(ARGV, 3))
