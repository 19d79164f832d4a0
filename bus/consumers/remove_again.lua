-- Remove a webhook or notifier that a backup brought back, but not a later one of the same name.
-- KEYS: its registry, consumers, parked, retries. ARGV: name, consumer, id.
local stored = redis.call('HGET', KEYS[1], ARGV[1])
if stored and (cjson.decode(stored).id or '') ~= ARGV[3] then return end
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[2], ARGV[2])
redis.call('DEL', KEYS[3], KEYS[4])
