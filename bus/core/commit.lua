#!lua flags=allow-oom
-- Apply groups' mutations and move their checkpoints, unless another process got there first.
-- It runs on a full Redis too, because reads depend on it.
-- KEYS: log, checkpoints, documents, aside, hold, shared, unshown, overflow, the keys to change, the log's others.
-- ARGV: last position, its stamp, the keys' prefix, channel, names to wake, the number of groups,
--       for each group its name, checkpoint expected, new checkpoint and number of mutations,
--       then for each mutation its command, key, argument count and arguments.
--       Hosted servers limit the number of arguments, so many come as one string in Redis's own protocol.
--       If that is empty, the last key holds it in as many parts as ARGV[2] says; see stage.lua.
-- Reply: 1 if done, 0 if a checkpoint or the log has moved, -1 if the views are being held still.
local log, checkpoints, documents, aside = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local shared, unshown, overflow = KEYS[6], KEYS[7], KEYS[8]

local function unpacked(packed)
  local find, sub, values = string.find, string.sub, {}
  local _, at, count = find(packed, '^%*(%d+)\r\n')
  for index = 1, count do
    local _, before, length = find(packed, '^%$(%d+)\r\n', at + 1)
    at = before + length + 2
    values[index] = sub(packed, before + 1, at - 2)
  end
  return values
end

local packed = ARGV[1]
if packed == '' then
  local parts, is_whole = {}, redis.call('HLEN', KEYS[#KEYS]) == tonumber(ARGV[2])
  for number = 1, is_whole and ARGV[2] or 0 do parts[number] = redis.call('HGET', KEYS[#KEYS], number) end
  redis.call('UNLINK', KEYS[#KEYS])
  if not is_whole then return 0 end
  packed = table.concat(parts)
end
local ARGV = #ARGV > 2 and ARGV or unpacked(packed)
local position, stamp, prefix, channel, woken = unpack(ARGV, 1, 5)

local TYPES = {
  GET = 'string', HSET = 'hash', HDEL = 'hash', HMGET = 'hash', SADD = 'set', SREM = 'set',
  ZADD = 'zset', ZREM = 'zset',
}

local names, moved = {}, {}
for index = 1, ARGV[6] do
  names[index] = ARGV[index * 4 + 3]
  moved[index * 2 - 1], moved[index * 2] = names[index], ARGV[index * 4 + 5]
end
local stored = redis.call('HMGET', checkpoints, unpack(names))
for index = 1, #names do
  if (stored[index] or '') ~= ARGV[index * 4 + 4] then return 0 end
end
if redis.call('EXISTS', KEYS[5]) == 1 then return -1 end
if not holds(log, position, stamp) then return 0 end -- a failover has lost the events of this batch

local function set_aside(key, form, value)
  local clock = redis.call('TIME')
  redis.call('HSET', aside, string.format('%s %s%06d@%s %s', key, clock[1], clock[2], position, form), value)
end

-- Redis does not roll back, so a key of the wrong type must not stop us. It makes way.
local function insist(command, key, ...)
  local reply = redis.pcall(command, key, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  -- Nor must a host's limit on one key, or nothing could be read again. append.lua then refuses new writes.
  if string.find(reply.err, 'record size exceeded') or string.find(reply.err, 'member size exceeded') then
    return redis.call('HSET', overflow, string.sub(key, #prefix + 1), reply.err)
  end
  local kind = redis.call('TYPE', key).ok
  if kind ~= 'none' and kind ~= TYPES[command] then
    set_aside(key, serialized(key))
    redis.call('UNLINK', key)
  end
  return redis.call(command, key, ...)
end

-- Whether other programs write to these keys, and these events are reaching them for the first time.
-- Not so in a replay, in a restore, or when a lost checkpoint makes the views start again.
local group, is_live
local function is_shared()
  if is_live == nil then
    local reached = redis.call('HGET', shared, names[group])
    is_live = reached and tonumber(reached) <= tonumber(string.match(stored[group] or '', '^%d+') or 0)
    if is_live then redis.call('HSET', shared, names[group], position) end
  end
  return is_live
end

-- Arguments: the key's name, its value, 1 if that was itself adopted, then the values adopted before it.
local function publish_document(key, first, final)
  local field, value, is_adopted = ARGV[first], ARGV[first + 1], ARGV[first + 2] == '1'
  local current, logged = insist('GET', key), redis.call('HGET', documents, field)
  local explained = not current or current == logged or current == value
  for index = first + 3, final do explained = explained or current == ARGV[index] end
  local adopts = is_adopted or final > first + 2
  if adopts then redis.call('HDEL', unshown, field) end

  if is_adopted and not explained then
    -- A script that has written again since its value was adopted keeps the newer one.
  elseif not explained and is_shared() then
    -- A script wrote while our write was on its way. Its value stays, and the writer puts ours on top.
    redis.call('HSETNX', unshown, field, adopts and ARGV[final] or logged or '')
  elseif current ~= value then
    if not explained then set_aside(key, 'string', current) end
    redis.call('SET', key, value)
  end
  insist('HSET', documents, field, value)
end

-- The arguments are buckets, then the bytes to add to each. A bucket's field holds its count of full pages, a
-- space, and its newest bytes. Each value is written whole, since Redis doubles the room of one that grows.
local PAGE_BYTES, BUCKETS_AT_ONCE = 504, 250
local function append(key, first, final)
  local count = (final - first + 1) / 2
  for from = first, first + count - 1, BUCKETS_AT_ONCE do
    local to, fields = math.min(from + BUCKETS_AT_ONCE, first + count) - 1, {}
    for index, held in ipairs(insist('HMGET', key, unpack(ARGV, from, to))) do
      local bucket, pages = ARGV[from + index - 1], string.match(held or '', '^%d+')
      local bytes = (pages and string.sub(held, #pages + 2) or '') .. ARGV[from + index - 1 + count]
      pages = tonumber(pages or 0)
      while #bytes >= PAGE_BYTES do
        insist('HSET', key, bucket .. ':' .. pages, string.sub(bytes, 1, PAGE_BYTES))
        pages, bytes = pages + 1, string.sub(bytes, PAGE_BYTES + 1)
      end
      fields[index * 2 - 1], fields[index * 2] = bucket, pages .. ' ' .. bytes
    end
    insist('HSET', key, unpack(fields))
  end
end

local function mutate(command, key, first, final)
  -- After a '?' comes what another program did itself. To repeat it could undo what that has done since.
  local is_echo = string.sub(command, 1, 1) == '?'
  if is_echo then command = string.sub(command, 2) end

  if is_echo and is_shared() then
    if command == 'DOCUMENT' then
      insist('HSET', documents, ARGV[first], ARGV[first + 1])
      redis.call('HDEL', unshown, ARGV[first])
    end
  elseif command == 'UNLINK' then
    if redis.call('UNLINK', key) == 1 then redis.call('HDEL', overflow, string.sub(key, #prefix + 1)) end
  elseif command == 'DOCUMENT' then
    publish_document(key, first, final)
  elseif command == 'APPEND' then
    append(key, first, final)
  else
    for at = first, final, 1000 do insist(command, key, unpack(ARGV, at, math.min(at + 999, final))) end
  end
end

local cursor = #names * 4 + 7
for index = 1, #names do
  group, is_live = index, nil
  for _ = 1, ARGV[index * 4 + 6] do
    local final = cursor + 2 + ARGV[cursor + 2]
    mutate(ARGV[cursor], prefix .. ARGV[cursor + 1], cursor + 3, final)
    cursor = final + 1
  end
end

redis.call('HSET', checkpoints, unpack(moved))
if woken ~= '' then redis.pcall('PUBLISH', channel, woken) end -- an ACL may forbid it; waiters then poll
return 1
