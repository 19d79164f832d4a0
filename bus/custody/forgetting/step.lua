#!lua flags=allow-oom
-- Replace a segment, and take out of the views what it no longer holds. It frees more than it adds.
-- KEYS: lock, floors, the stream, catalog, each new segment, the keys that the edits name, the log's others.
-- ARGV: holder, the old heading, the mark on which all this rests (2), as JSON the floors expected and the
--       edits, the bytes that the edits point into, then each new heading, last position and segment.
-- An edit is a command, the index of its key and its arguments; a pair of numbers stands for those bytes.
-- Reply: 1 if done, 0 if the segment or a floor has changed, -1 if a failover has taken the mark.
local catalog, segments, bytes = KEYS[4], (#ARGV - 7) / 3, ARGV[7]
if not holds(KEYS[3], ARGV[3], ARGV[4]) then return -1 end
for key, floor in pairs(cjson.decode(ARGV[5])) do
  if tonumber(redis.call('HGET', KEYS[2], key) or 0) > floor then return 0 end
end
if redis.call('ZREM', catalog, ARGV[2]) == 0 then return 0 end
for index = 1, segments do
  local at = 5 + index * 3
  redis.call('SET', KEYS[4 + index], ARGV[at + 2])
  redis.call('ZADD', catalog, ARGV[at + 1], ARGV[at])
end

local function key_at(index) return KEYS[5 + segments + index] end

-- Projectors remember which keys are owned, for as long as the checkpoints are those that they left.
local function start_generation(checkpoints, generation)
  local stored = redis.call('HGETALL', checkpoints)
  for at = 1, #stored, 2 do
    redis.call('HSET', checkpoints, stored[at], string.match(stored[at + 1], '^.* ') .. generation)
  end
end

-- Redis does not roll back, so a key of another type, which another program may have left, is passed over.
for _, edit in ipairs(cjson.decode(ARGV[6])) do
  local command, key = edit[1], key_at(edit[2])
  for at = 3, #edit do
    if type(edit[at]) == 'table' then edit[at] = string.sub(bytes, edit[at][1] + 1, edit[at][2]) end
  end
  if command == 'DISOWN' then
    -- The set's size when it was last seen, the set of owned keys, the set's name, checkpoints, a new generation.
    local size = redis.pcall('ZCARD', key)
    if size == edit[3] or type(size) ~= 'number' then
      redis.pcall('SREM', key_at(edit[4]), edit[5])
      start_generation(key_at(edit[6]), edit[7])
    end
  elseif command == 'UNADOPT' then -- the member, its score, the hash of digests, its digest, its position
    local score = redis.pcall('ZSCORE', key, edit[3])
    local is_unmoved = type(score) == 'string' and tonumber(score) == tonumber(edit[4])
    if is_unmoved and redis.pcall('HGET', key_at(edit[5]), edit[6]) == edit[7] then
      redis.call('ZREM', key, edit[3])
    end
  else
    redis.pcall(command, key, unpack(edit, 3))
  end
end
return 1
