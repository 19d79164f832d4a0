#!lua flags=allow-oom
-- Move members from a sorted set to its index, unless either has changed since they were read.
-- KEYS: lock, the set, its index, the digests of its dated posts, those of its adopted members.
-- ARGV: holder, the summary expected, how many newer members must stay, then as JSON a row for each member,
--       the fields to remove and the fields to set; then each member, oldest first, and each field's value.
-- A member's row is {score, digest if it is a dated post, digest if it was adopted, position}.
-- Reply: 1 if done.
local set, index, dated, adopted = KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local rows, removed, fields = cjson.decode(ARGV[4]), cjson.decode(ARGV[5]), cjson.decode(ARGV[6])
local before_members, before_values = 6, 6 + #rows

if (redis.call('HGET', index, 'summary') or '') ~= ARGV[2] then return 0 end
if redis.call('TYPE', set).ok ~= 'zset' then return 0 end
for at, row in ipairs(rows) do
  local score = redis.call('ZSCORE', set, ARGV[before_members + at])
  if score ~= row[1] then return 0 end
  -- The key may have been deleted, and the same member adopted again.
  if row[3] ~= '' and redis.call('HGET', adopted, row[3]) ~= row[4] then return 0 end
end
if redis.call('ZREVRANK', set, ARGV[before_values]) < tonumber(ARGV[3]) then return 0 end

for _, field in ipairs(removed) do redis.call('HDEL', index, field) end
for at, field in ipairs(fields) do redis.call('HSET', index, field, ARGV[before_values + at]) end
redis.call('ZREM', set, unpack(ARGV, before_members + 1, before_values))
for _, row in ipairs(rows) do
  if row[2] ~= '' then redis.call('HDEL', dated, row[2]) end
  if row[3] ~= '' then redis.call('HDEL', adopted, row[3]) end
end
return 1
