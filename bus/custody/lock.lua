#!lua flags=allow-oom
-- Take or keep the custody lock. It names its holder until another takes it, so it also serves as a fence.
-- KEYS: lock. ARGV: holder, lifetime in ms, 1 if it may be taken from a holder whose time is up.
local holder, expires_at = unpack(redis.call('HMGET', KEYS[1], 'holder', 'expires_at'))
local now = now_ms()
if holder ~= ARGV[1] and (ARGV[3] ~= '1' or now < tonumber(expires_at or 0)) then return 0 end
redis.call('HSET', KEYS[1], 'holder', ARGV[1], 'expires_at', string.format('%d', now + ARGV[2]))
return 1
