-- Functions for the scripts that look at the log.
local function now_ms()
  local clock = redis.call('TIME')
  return clock[1] * 1000 + math.floor(clock[2] / 1000)
end

local function row_at(log, position)
  local id = string.format('%d', position)
  return redis.call('XRANGE', log, id, id)[1]
end

-- False if a failover has lost that entry, whether or not its position has been used again.
local function holds(log, position, stamp)
  if tonumber(position) == 0 then return true end
  local row = row_at(log, position)
  return row ~= nil and (row[2][4] or '') == stamp
end

local function lowest_position(checkpoints)
  local lowest = math.huge
  for _, checkpoint in ipairs(checkpoints) do
    lowest = math.min(lowest, tonumber(string.match(checkpoint or '0', '^%d+')))
  end
  return lowest
end
