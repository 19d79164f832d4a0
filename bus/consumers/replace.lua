#!lua flags=allow-oom
-- Replace a field, but never bring back one that was removed meanwhile. KEYS: hash. ARGV: field, value.
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
