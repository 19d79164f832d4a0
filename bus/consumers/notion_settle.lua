#!lua flags=allow-oom
-- A row is no longer stale, unless a runner that took over meanwhile has noted a newer change.
-- KEYS: dirty, changes. ARGV: entity, the change that was written.
if redis.call('HGET', KEYS[2], ARGV[1]) == ARGV[2] then
  redis.call('ZREM', KEYS[1], ARGV[1])
  redis.call('HDEL', KEYS[2], ARGV[1])
end
