#!lua flags=allow-oom
-- One step in restoring a key. Steps are numbered, so a resend does nothing and a lost one is noticed.
-- KEYS: lock, the key, its copy, a row that is too large for one request, documents, versions.
-- ARGV: holder, step number, action, type, expiry (0 if none), the key's name if the log shares it (or ''),
--       the backup's last position, 1 to write straight into the key, then a command and its arguments.
-- Reply: 0 if an earlier step is missing.
local lock, key, copy, staged = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local number, action, kind, expires_at, name = tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5], ARGV[6]
local done = tonumber(redis.call('HGET', lock, staged) or 0)
if number ~= done + 1 then return number <= done and 1 or 0 end

local here = redis.call('TYPE', key).ok

-- Only a view gives way, and only as the backup's own log left it.
local function may_replace()
  if name == '' or tonumber(redis.call('HGET', KEYS[6], name) or 0) > tonumber(ARGV[7]) then return false end
  return here ~= kind or (kind == 'string' and redis.call('GET', key) == redis.call('HGET', KEYS[5], name))
end

local function write(command, ...)
  if ARGV[8] ~= '1' then return redis.call(command, copy, ...) end
  if here ~= kind then
    if here ~= 'none' and not may_replace() then return end
    redis.call('UNLINK', key)
  end
  redis.call(command, key, ...)
  if here ~= kind and expires_at ~= '0' then redis.call('PEXPIREAT', key, expires_at) end
end

if action == 'write' then
  write(unpack(ARGV, 9))
elseif action == 'stage' then
  redis.call('APPEND', staged, ARGV[9])
elseif action == 'write staged' then
  local parts, start = {}, 0
  for index, length in ipairs(cjson.decode(ARGV[10])) do
    parts[index] = length > 0 and redis.call('GETRANGE', staged, start, start + length - 1) or ''
    start = start + length
  end
  write(ARGV[9], unpack(parts))
  redis.call('UNLINK', staged)
elseif here == 'none' or may_replace() then
  redis.call('UNLINK', key)
  redis.call('RENAME', copy, key)
  if expires_at ~= '0' then redis.call('PEXPIREAT', key, expires_at) end
else
  redis.call('UNLINK', copy)
end
redis.call('HSET', lock, staged, number)
return 1
