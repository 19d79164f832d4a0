-- Append each write whose conditions hold. The only writer of the log.
-- KEYS: log, heads, owned, this sender's marker, the workers' leases (2), shared, documents, overflow,
--       keys that the plan names, the log's others.
-- ARGV: sequence, stamp, the tenant's prefix, plan, the events of every write as one opaque string,
--       and 1 if the store is to count as full already.
-- Plan, one row a write: {each event's length, subjects touched, checks}.
-- Reply: JSON {time, live workers plus 3 if the store is shared, 1 if this log has the sender's last request,
--        outcome per write: its first position, or a refusal}.
-- It has no #!lua line, because with one a full Redis would either refuse the whole script or refuse nothing.
-- This way we can tell that it is full, and still answer a resend and store acks and deletes.
local heads, owned, marker = KEYS[2], KEYS[3], KEYS[4]
local sequence, stamp = tonumber(ARGV[1]), ARGV[2]
local MOVED, FOREIGN, REPEATED, FULL = -1, -2, -3, -4
local MARKER_S, IDEMPOTENCY_S, MAX_HEADS, TOTAL = 600, 86400, 20000, '\ntotal'

-- This first write also finds out whether Redis is full. Its value still turns away every earlier request.
local previous = redis.pcall('SET', marker, string.format('%d ', sequence - 1), 'EX', MARKER_S, 'GET')
local full = type(previous) == 'table'
if full then
  if not string.find(previous.err, 'OOM') then return previous end
  previous = redis.call('GET', marker)
  redis.call('DEL', marker) -- once a script has written, Redis lets it finish
end
local previous_sequence, previous_reply = string.match(previous or '', '^(%d+) (.*)$')
if previous_sequence and tonumber(previous_sequence) >= sequence then
  redis.call('SET', marker, previous, 'EX', MARKER_S) -- and so WAIT covers the first attempt too
  return previous_reply
end
local follows = tonumber(previous_sequence) == sequence - 1 and previous_reply ~= ''

-- EXISTS counts a key each time that it is named, so one command tells all three.
local shared, overflow = KEYS[7], KEYS[9]
local present = redis.call('EXISTS', KEYS[5], KEYS[6], shared, shared, shared,
  overflow, overflow, overflow, overflow, overflow, overflow)
full, present = full or ARGV[6] == '1' or present >= 6, present % 6

local at = string.format('%d', now_ms())
local log, head = find_log(KEYS[1])
local touched = {} -- what goes into the heads at the end
local stored = {} -- what was there before
local function head_of(subject)
  if touched[subject] then return touched[subject] end
  if stored[subject] == nil then stored[subject] = redis.call('HGET', heads, subject) end
  return stored[subject]
end

-- The heads are dropped when they grow large; the empty subject says at which position.
local function has_moved(subject, position)
  return tonumber(head_of('') or 0) > position or tonumber(head_of(subject) or 0) > position
end

local function is_shown(key)
  return redis.pcall('GET', key) == redis.call('HGET', KEYS[8], key:sub(#ARGV[3] + 1))
end

local function is_met(position, position_stamp, before_ms, subjects, document)
  if document and not is_shown(KEYS[document]) then return false end
  if before_ms > 0 and tonumber(at) >= before_ms then return false end
  for _, subject in ipairs(subjects) do
    if has_moved(subject, position) then return false end
  end
  return holds(log, position, position_stamp)
end

local foreign = {}
local function is_foreign(key)
  if foreign[key] == nil then
    local kind = redis.call('TYPE', key).ok
    local ours = (kind == 'zset' or kind == 'hash') and redis.call('SISMEMBER', owned, key:sub(#ARGV[3] + 1)) == 1
    foreign[key] = kind ~= 'none' and not ours
  end
  return foreign[key]
end

-- The most that a subject can hold by now, noted as "<position> <total>". Unknown after a write with no quota.
local function total(subject)
  local position, most = string.match(head_of(subject .. TOTAL) or '', '(%d+) (%d+)')
  return position and not has_moved(subject, tonumber(position)) and tonumber(most) or math.huge
end

local NONE = {}
local function refusal(checks, taken)
  if checks.once and redis.call('EXISTS', KEYS[checks.once[1]]) == 1 then return REPEATED end
  if full and not checks.essential then return FULL end
  for _, index in ipairs(checks.adopt or NONE) do
    if is_foreign(KEYS[index]) then return FOREIGN end
  end
  for _, condition in ipairs(checks.conditions or NONE) do
    if not is_met(unpack(condition)) then return MOVED end
  end
  for _, quota in ipairs(checks.quotas or NONE) do
    local subject, position, used, amount, limit, replaces = unpack(quota)
    local moved = not replaces and has_moved(subject, position)
    taken[subject] = amount + (replaces and 0 or taken[subject] or moved and total(subject) or used)
    if moved and taken[subject] > limit then return MOVED end
  end
end

local outcomes, events, start = {}, ARGV[5], 1
for index, write in ipairs(cjson.decode(ARGV[4])) do
  local lengths, subjects, checks, taken = write[1], write[2], write[3], {}
  outcomes[index] = refusal(checks, taken)
  local first = head + 1
  for _, length in ipairs(lengths) do
    if not outcomes[index] then
      head = head + 1
      local event = string.sub(events, start, start + length - 1)
      redis.call('XADD', log, string.format('%d-0', head), 'at', at, 'stamp', stamp, 'event', event)
    end
    start = start + length
  end
  if not outcomes[index] then
    outcomes[index] = first
    for _, subject in ipairs(subjects) do touched[subject] = string.format('%d', head) end
    for subject, most in pairs(taken) do touched[subject .. TOTAL] = string.format('%d %d', head, most) end
    if checks.once then
      local note = string.format('%d %s', outcomes[index], checks.once[2])
      redis.call('SET', KEYS[checks.once[1]], note, 'EX', IDEMPOTENCY_S)
    end
  end
end

local added, notes = 0, {}
for subject, note in pairs(touched) do notes[#notes + 1], notes[#notes + 2] = subject, note end
for first = 1, #notes, 1000 do
  added = added + redis.call('HSET', heads, unpack(notes, first, math.min(first + 999, #notes)))
end
if added > 0 and redis.call('HLEN', heads) > MAX_HEADS then
  redis.call('UNLINK', heads)
  redis.call('HSET', heads, '', string.format('%d', head))
end

local reply = string.format('[%s,%d,%d,%s]', at, present, follows and 1 or 0, cjson.encode(outcomes))
redis.call('SET', marker, ARGV[1] .. ' ' .. reply, 'EX', MARKER_S)
return reply
