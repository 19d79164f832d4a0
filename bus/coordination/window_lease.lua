#!lua flags=allow-oom
-- Take or extend the lease on a window's name, or give it up (ttl 0).
-- KEYS: the open windows. ARGV: name, lease, ttl in ms, who the window is.
-- Reply: 0 if another window has the name, 1 if we had it, 2 if it was free.
local lease, expires_at = string.match(redis.call('HGET', KEYS[1], ARGV[1]) or '', '^(%S+) (%d+) ')
local now = now_ms()
local is_held = lease and tonumber(expires_at) > now
if is_held and lease ~= ARGV[2] then return 0 end
if ARGV[3] == '0' then
  redis.call('HDEL', KEYS[1], ARGV[1])
else
  redis.call('HSET', KEYS[1], ARGV[1], string.format('%s %d %s', ARGV[2], now + ARGV[3], ARGV[4]))
end
return is_held and 1 or 2
