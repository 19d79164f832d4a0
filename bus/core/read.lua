#!lua flags=no-writes
-- Run read commands at one instant, provided that the views have reached a position.
-- KEYS: log, checkpoints, the commands' keys (or as many as a request has room for), the log's others.
-- ARGV: that position (-1: the head), the commands as JSON, their keys' prefix, the groups (2).
-- Reply: head, whether the log has a sealed part, time, the checkpoints, and the commands' replies unless the views are behind.
local log, head = find_log(KEYS[1])
local is_sealed = log ~= first_name(log)
local checkpoints = redis.call('HMGET', KEYS[2], ARGV[4], ARGV[5])
local target = tonumber(ARGV[1])
if target < 0 or target > head then target = head end
if lowest_position(checkpoints) < target then return {head, is_sealed, now_ms(), checkpoints} end

-- ZPAGE: members and scores in a range, bounded by bytes as well as by count; then 1 if there may be more.
local function zpage(key, from, to, reverse, skip, count, bytes)
  local page, step, room = {}, 2, bytes
  while count > 0 and (bytes > 0 or #page == 0) do
    step = math.min(step, count)
    local rows = redis.pcall(reverse and 'ZREVRANGEBYSCORE' or 'ZRANGEBYSCORE', key, from, to,
      'WITHSCORES', 'LIMIT', skip, step)
    if rows.err then return rows end
    for at = 1, #rows do
      page[#page + 1] = rows[at]
      bytes = bytes - #rows[at]
    end
    if #rows < step * 2 then return {page, 0} end
    skip, count = skip + step, count - step
    step = math.min(math.ceil(bytes / ((room - bytes) / (#page / 2))), 32) -- as many as should fit, by those so far
  end
  return {page, 1}
end

-- ENTRIES: at, stamp and event of each position (false if not in the stream), stopping once past a number of bytes.
local function entries(_, bytes, positions)
  local rows = {}
  for index, position in ipairs(positions) do
    local row = row_at(log, position)
    rows[index] = row ~= nil and {row[2][2], row[2][4] or '', row[2][6] or ''}
    bytes = bytes - (row and #rows[index][3] or 0)
    if bytes <= 0 then break end
  end
  return rows
end

local replies = {}

-- The values of any number of a hash's fields.
local function values_of(key, fields)
  local values = {}
  for first = 1, #fields, 1000 do
    local some = redis.pcall('HMGET', key, unpack(fields, first, math.min(first + 999, #fields)))
    if some.err then return some end
    for index, value in ipairs(some) do values[first + index - 1] = value end
  end
  return values
end

-- LOOKUP: the fields of a hash that the last reply names, then their values. Every `step`th item of that reply is
-- used, or the event of such a row; `pattern` finds the name in it.
local function lookup(key, pattern, step)
  local fields, seen, items = {}, {}, replies[#replies]
  for index = 1, #items, step do
    local item = items[index]
    local name = item and string.match(type(item) == 'table' and item[3] or item, pattern)
    if name and not seen[name] then seen[name], fields[#fields + 1] = true, name end
  end
  local values = values_of(key, fields)
  return values.err and values or {fields, values}
end

-- UNLESS_SAME: a field of a hash, or 1 if the last reply is that very value, which may be megabytes.
local function unless_same(key, field)
  local value = redis.pcall('HGET', key, field)
  return value and value == replies[#replies] and 1 or value
end

-- NEWS: some fields of a hash of feeds; then the number and head of each followed feed that has a row past both
-- `after` and a mark. The last two replies are a JSON list whose second item is that mark, and a hash whose
-- fields, with each of `suffixes`, name the feeds.
local function news(key, fields, suffixes, after, heeds_mark)
  local marks, followed, fixed, heads = replies[#replies - 1], replies[#replies], #fields, {}
  if heeds_mark and type(marks) == 'string' then after = math.max(after, string.match(marks, ',(%d+)') or 0) end
  for index = 1, #followed, 2 do
    for _, suffix in ipairs(suffixes) do fields[#fields + 1] = followed[index] .. suffix end
  end
  local values = values_of(key, fields)
  if values.err then return values end
  for index = fixed + 1, #fields do
    if values[index] and tonumber(string.match(values[index], '^%[(%d+)') or math.huge) > after then
      heads[#heads + 1], heads[#heads + 2] = index - fixed - 1, values[index]
    end
  end
  return {{unpack(values, 1, fixed)}, heads}
end

-- CHUNKS: enough of a feed's chunks to hold `count` rows from `first` up, or from `last` (false: the end) down.
local function chunks(key, first, last, count, reverse)
  local found, from, to, skip = {}, first, '+inf', 0
  if reverse then
    from, to = last and '(' .. last or '+inf', first
    if last then found = redis.pcall('ZRANGEBYSCORE', key, last, '+inf', 'LIMIT', 0, 1) end
  end
  while count > 0 and not found.err do
    local step = math.ceil(count / 100) + 1
    local some = redis.pcall(reverse and 'ZREVRANGEBYSCORE' or 'ZRANGEBYSCORE', key, from, to, 'LIMIT', skip, step)
    if some.err then return some end
    for _, chunk in ipairs(some) do
      -- The chunk in which the range begins may have just one row in it.
      count = count - ((reverse or #found > 0) and string.byte(chunk, 1) * 256 + string.byte(chunk, 2) or 1)
      found[#found + 1] = chunk
      if count <= 0 then break end
    end
    if #some < step then break end
    skip = skip + step
  end
  return found
end

-- Visit a node's targets in a graph (graph.py), from a page of its bucket on. Returns how many pages that took,
-- and the page to go on from unless that was all.
local BUCKETS, NODES, FOLLOWED, PAGES_AT_ONCE = 4096, 2 ^ 36, 2 ^ 39, 32
local function each_target(key, node, page, visit)
  local bucket, rest = node % BUCKETS, math.floor(node / BUCKETS)
  local full, newest = string.match(redis.call('HGET', key, bucket) or '', '^(%d+) (.*)$')
  full = tonumber(full or 0)
  local stop, fields, edges = math.min(page + PAGES_AT_ONCE, full), {}, ''
  for number = page, stop - 1 do fields[#fields + 1] = bucket .. ':' .. number end
  if #fields > 0 then edges = table.concat(redis.call('HMGET', key, unpack(fields))) end
  if stop == full then edges = edges .. (newest or '') end
  local mark = string.char(math.floor(rest / 65536), math.floor(rest / 256) % 256, rest % 256)
  local at = string.find(edges, mark, 1, true)
  while at do
    if at % 8 == 1 then
      local a, b, c, d, e = string.byte(edges, at + 3, at + 7)
      visit((((a * 256 + b) * 256 + c) * 256 + d) * 256 + e)
    end
    at = string.find(edges, mark, at + 8 - (at - 1) % 8, true)
  end
  return #fields, stop < full and stop
end

-- EDGE: 1 if a node has this target.
local function edge(key, node, wanted)
  local found, page = 0, 0
  while page and found == 0 do
    page = select(2, each_target(key, node, page, function(target) found = target == wanted and 1 or found end))
  end
  return found
end

-- WALK: the targets of the nodes that these lead to, breadth first, for a few milliseconds; then the nodes that
-- are left, each with its page.
-- With `alone`, it follows no target.
local function walk(key, queue, passed, alone)
  local seen, targets, left, next, work = {}, {}, {}, 1, 0
  for _, node in ipairs(passed) do seen[node] = true end
  for _, place in ipairs(queue) do seen[place[1]] = true end
  local function visit(target)
    local node = not alone and target >= FOLLOWED and target % NODES
    targets[#targets + 1] = target
    if node and not seen[node] then seen[node], queue[#queue + 1] = true, {node, 0} end
  end
  while queue[next] and work + #targets < 10000 do
    local pages, following = each_target(key, queue[next][1], queue[next][2], visit)
    if following then queue[next][2] = following else next = next + 1 end
    work = work + 8 + 2 * pages
  end
  for index = next, #queue do left[#left + 1], left[#left + 2] = unpack(queue[index]) end
  return {targets, left}
end

-- A damaged key then fails its own command alone, as with redis.pcall.
local function guarded(command)
  return function(...)
    local ok, reply = pcall(command, ...)
    return ok and reply or {err = 'ERR it is damaged'}
  end
end

local OUR_COMMANDS = {
  EDGE = guarded(edge), WALK = guarded(walk), LOOKUP = lookup, NEWS = news, CHUNKS = chunks, ZPAGE = zpage,
  ENTRIES = entries, UNLESS_SAME = unless_same,
}
for index, command in ipairs(cjson.decode(ARGV[2])) do
  local key = ARGV[3] .. command[2]
  if OUR_COMMANDS[command[1]] then
    replies[index] = OUR_COMMANDS[command[1]](key, unpack(command, 3))
  else
    replies[index] = redis.pcall(command[1], key, unpack(command, 3))
  end
end
return {head, is_sealed, now_ms(), checkpoints, replies}
