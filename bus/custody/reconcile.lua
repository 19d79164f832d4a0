#!lua flags=allow-oom
-- Compare one page of a live key with its replay, and mend it if asked.
-- KEYS: lock, live checkpoints, replayed checkpoints, keys left to mend, aside, documents, live, replayed.
-- ARGV: holder, the key's name, 'compare' or 'mend', side to walk, cursor, page size, the groups (2).
-- Reply: what is wrong ('' if nothing), members that others wrote, next side ('' at the end), next cursor.
--        'moved' says that the live views are not where the replay is, so nothing was compared.
local pending, aside, documents, live, replayed = KEYS[4], KEYS[5], KEYS[6], KEYS[7], KEYS[8]
local name, mending, side, cursor, count = ARGV[2], ARGV[3] == 'mend', ARGV[4], ARGV[5], ARGV[6]
local shared = string.sub(name, 1, 5) == 'acmi:' -- other programs write there too
local PAGE_BYTES = 1024 * 1024
local TYPES = {
  zset = {scan = 'ZSCAN', size = 'ZCARD', get = 'ZSCORE', step = 2},
  hash = {scan = 'HSCAN', size = 'HLEN', get = 'HGET', step = 2},
  set = {scan = 'SSCAN', size = 'SCARD', get = 'SISMEMBER', step = 1},
  stream = {size = 'XLEN'},
}

local function position(checkpoints, group)
  return string.match(redis.call('HGET', checkpoints, group) or '0', '^%d+')
end

if mending then
  if redis.call('SISMEMBER', pending, name) == 0 then return {'', 0, '', '0'} end -- a resend
elseif position(KEYS[2], ARGV[7]) ~= position(KEYS[3], ARGV[7])
  or position(KEYS[2], ARGV[8]) ~= position(KEYS[3], ARGV[8]) then
  return {'moved', 0, side, cursor}
end

local function finish(problem, foreign)
  if mending then redis.call('SREM', pending, name) end
  return {problem, foreign or 0, '', '0'}
end

local function set_aside(form, value)
  local clock = redis.call('TIME')
  local at = position(KEYS[3], ARGV[7])
  redis.call('HSET', aside, string.format('%s %s%06d@%s %s', live, clock[1], clock[2], at, form), value)
end

local function replace(problem)
  if mending then
    redis.call('UNLINK', live)
    if redis.call('EXISTS', replayed) == 1 then redis.call('RENAME', replayed, live) end
  end
  return finish(problem)
end

local kind, wanted = redis.call('TYPE', live).ok, redis.call('TYPE', replayed).ok
if kind == 'none' then return replace(wanted == 'none' and '' or 'missing') end
if wanted == 'none' then
  if not shared then return replace('stale') end
  if kind == 'string' and redis.call('GET', live) == redis.pcall('HGET', documents, name) then
    return replace('stale')
  end
  if kind ~= 'zset' then return finish('', 1) end
  side = 'live'
elseif kind ~= wanted then
  if mending and shared then set_aside(serialized(live)) end
  return replace('changed')
elseif kind == 'string' then
  local value = redis.call('GET', live)
  if value == redis.call('GET', replayed) then return finish('') end
  if mending and value ~= redis.pcall('HGET', documents, name) then set_aside('string', value) end
  return replace('changed')
end

local commands = TYPES[kind]
local surplus = redis.call(commands.size, live) - redis.call(commands.size, replayed)
if not shared and (mending or surplus ~= 0) then return replace('changed') end

local walked = side == 'live' and live or replayed
local bytes = redis.pcall('MEMORY', 'USAGE', walked, 'SAMPLES', 16) -- a hosted server may lack it
if type(bytes) == 'number' then
  local fitting = math.floor(PAGE_BYTES * redis.call(commands.size, walked) / bytes)
  count = math.max(1, math.min(tonumber(count), fitting))
end

if kind == 'stream' then
  local rows = redis.call('XRANGE', replayed, cursor, '+', 'COUNT', count)
  if cjson.encode(rows) ~= cjson.encode(redis.call('XRANGE', live, cursor, '+', 'COUNT', count)) then
    return finish('changed')
  end
  return #rows < tonumber(count) and finish('') or {'', 0, side, '(' .. rows[#rows][1]}
end

local page = redis.call(commands.scan, walked, cursor, 'COUNT', count)
local rows, problem, foreign, displaced = page[2], '', 0, {}
for at = 1, #rows, commands.step do
  local member, value = rows[at], kind == 'set' and 1 or rows[at + 1]
  local other = redis.call(commands.get, side == 'live' and replayed or live, member)
  if side == 'replayed' then
    if other ~= value and not (kind == 'zset' and other and tonumber(other) == tonumber(value)) then
      if not mending then return finish('changed') end
      problem = 'changed'
      if kind == 'hash' and other then displaced[#displaced + 1] = member .. ' ' .. other end
      if kind == 'zset' then redis.call('ZADD', live, value, member)
      elseif kind == 'hash' then redis.call('HSET', live, member, value)
      else redis.call('SADD', live, member) end
    end
  elseif not other or other == 0 then
    if kind == 'zset' and string.find(member, '^{"_position":[ %d]+,') then
      problem = wanted == 'none' and 'stale' or 'changed'
      if not mending then return finish(problem) end
      displaced[#displaced + 1] = value .. ' ' .. member
      redis.call('ZREM', live, member)
    else
      foreign = foreign + 1
    end
  end
end
if #displaced > 0 then set_aside('members', table.concat(displaced, '\n')) end

if page[1] ~= '0' then return {problem, foreign, side, page[1]} end
if side == 'replayed' and redis.call(commands.size, live) > redis.call(commands.size, replayed) then
  return {problem, foreign, 'live', '0'}
end
return finish(problem, foreign)
