-- Put a sorted set in the place of a timeline that another program keeps as a list or a stream.
-- KEYS: the timeline, the sorted set, aside, the log's. ARGV: its fingerprint before it was read, the members made of it.
-- Reply: 0 if it has changed since. With no ARGV, its fingerprint, or nil if it is of neither type.
local key, fingerprint = KEYS[1], false
local kind = redis.call('TYPE', key).ok
-- Both ends count, since a push to a capped one leaves its length as it was.
if kind == 'list' then
  fingerprint = {redis.call('LLEN', key), redis.call('LINDEX', key, 0), redis.call('LINDEX', key, -1)}
elseif kind == 'stream' then
  fingerprint = {redis.call('XLEN', key), redis.call('XREVRANGE', key, '+', '-', 'COUNT', 1)}
end
fingerprint = fingerprint and redis.sha1hex(cjson.encode(fingerprint))
if #ARGV == 0 then return fingerprint end
if fingerprint ~= ARGV[1] or redis.call('ZCARD', KEYS[2]) ~= tonumber(ARGV[2]) then
  redis.call('UNLINK', KEYS[2])
  return 0
end
local clock = redis.call('TIME')
local _, head = find_log(KEYS[4])
local form, value = serialized(key)
redis.call('HSET', KEYS[3], string.format('%s %s%06d@%d %s', key, clock[1], clock[2], head, form), value)
redis.call('UNLINK', KEYS[1])
if ARGV[2] ~= '0' then
  redis.call('RENAME', KEYS[2], KEYS[1])
  redis.call('PERSIST', KEYS[1])
end
return 1
