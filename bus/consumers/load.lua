#!lua flags=no-writes
-- A consumer's progress, and the newest of its marks that the log still holds.
-- KEYS: log, consumers, parked, retries. ARGV: consumer.
-- Reply: progress, how many of its marks are lost, how many events are parked, the first one to retry.
local stored = redis.call('HGET', KEYS[2], ARGV[1])
if not stored then return false end

local lost = 0
for _, mark in ipairs(cjson.decode(stored).trail) do
  if holds(KEYS[1], mark[1], mark[2]) then break end
  lost = lost + 1
end
return {stored, lost, redis.call('HLEN', KEYS[3]), redis.call('ZRANGE', KEYS[4], 0, 0)}
