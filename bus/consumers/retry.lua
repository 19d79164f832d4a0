#!lua flags=allow-oom
-- Ask for parked events to be delivered again, or record how that went.
-- KEYS: parked, retries. ARGV: 'ask' and positions; or 'failed', a position and its new note.
if ARGV[1] == 'failed' then
  if redis.call('HEXISTS', KEYS[1], ARGV[2]) == 1 then redis.call('HSET', KEYS[1], ARGV[2], ARGV[3]) end
  return redis.call('ZREM', KEYS[2], ARGV[2])
end
for at = 2, #ARGV do
  redis.call('ZADD', KEYS[2], ARGV[at], ARGV[at])
end
return 1
