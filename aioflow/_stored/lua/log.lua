-- A topic's values, each stored once. By position, 'log' has a value's piece, and 'wanted' counts
-- the subscriptions that have yet to take or drop it.
--
-- A subscription's backlog is made of *runs*: pieces that point into the log as others do into a
-- blob, with one value for a byte. A read is granted the values' own pieces. So from then on they
-- are a queue's elements like any other.
--
-- From arguments.lua: ROOT
-- From calls.lua: first_score, refer, spend
-- From counted.lua: MOST_BYTES, MOST_PIECES, size_of
-- From rows.lua: ROWS, number, pop, put_entry
-- From queue_options.lua: define_options

local LOG = 'log'
local values = {} -- by position, the pieces that this tick has read or written
local releases = {} -- by position, how many subscriptions have let go of it in this tick

local function run_of(position, rows)
  return {rows, LOG, position, rows}
end

local function is_run(piece)
  return piece[3] and piece[2] == LOG
end

local function field_of(position)
  return string.format('%d', position)
end

local function append_to_log(position, piece, subscriptions)
  if subscriptions == 0 then return refer(piece, -1) end
  values[position] = piece
  R('HSET', ROOT .. 'log', field_of(position), pack(piece))
  R('HSET', ROOT .. 'wanted', field_of(position), field_of(subscriptions))
end

local function value_at(position)
  if not values[position] then
    values[position] = unpack_(R('HGET', ROOT .. 'log', field_of(position)))
  end
  return values[position]
end

local function release_run(run, times)
  for position = run[3], run[3] + run[1] - 1 do
    if not releases[position] then spend(1 / 4) end
    releases[position] = (releases[position] or 0) + times
  end
  spend(run[1] / 100)
end

-- The runs of subscriptions that have ended are added up, so that one pass releases them all.
-- 'edges' has the positions at which the number of such runs changes, and 'steps' by how much.

local function add_step(position, step)
  local field = field_of(position)
  if R('HINCRBY', ROOT .. 'steps', field, field_of(step)) ~= 0 then
    R('ZADD', ROOT .. 'edges', field, field)
  else
    R('HDEL', ROOT .. 'steps', field)
    R('ZREM', ROOT .. 'edges', field)
  end
end

local function release_later(run)
  add_step(run[3], 1)
  add_step(run[3] + run[1], -1)
end

-- Release up to so many of those values. Return whether that was all.
local function release_some(rows)
  while true do
    local start = first_score('edges')
    if not start or rows <= 0 then return not start end
    local times = tonumber(R('HGET', ROOT .. 'steps', field_of(start)))
    add_step(start, -times)
    local stop = math.min(first_score('edges'), start + rows)
    release_run(run_of(start, stop - start), times)
    add_step(stop, times)
    rows = rows - (stop - start) - 2
  end
end

local function free_released_values()
  for position, count in pairs(releases) do
    local field = field_of(position)
    if R('HINCRBY', ROOT .. 'wanted', field, field_of(-count)) == 0 then
      refer(value_at(position), -1)
      R('HDEL', ROOT .. 'wanted', field)
      R('HDEL', ROOT .. 'log', field)
    end
  end
end

-- The queue's rules, widened to runs

local refer_to_blob = refer

function refer(piece, times)
  if piece and is_run(piece) then release_run(piece, -times) else refer_to_blob(piece, times) end
end

define_options()

-- Return whether a run begins where an entry ends.
local function continues(entry, position, run)
  local piece = entry[2]
  return is_run(piece) and is_run(run) and entry[1] + piece[1] == position and piece[3] + piece[1] == run[3]
end

-- A run joins the one before it if it can, so a backlog without gaps is one entry.
function kind.accept(entries)
  for _, new in ipairs(entries) do
    local entry, rows = number({0, new[2]}), new[2][1]
    local packed_last = S.size > 0 and R('ZRANGE', ROWS, -1, -1)[1]
    local last = packed_last and unpack_(packed_last)
    if last and continues(last, entry[1], entry[2]) then
      R('ZREM', ROWS, packed_last)
      entry = {last[1], run_of(last[2][3], last[2][1] + rows)}
    end
    put_entry(ROWS, entry)
    S.size = S.size + rows
  end
end

local function first_value_of(run_entry)
  local run = run_entry[2]
  return {run_entry[1], value_at(run[3])}, run[1] > 1 and {run_entry[1] + 1, run_of(run[3] + 1, run[1] - 1)}
end

function kind.take(wanted, read)
  local taken, bytes, is_full = {}, 0, false
  for _, entry in ipairs((pop(ROWS, wanted, read))) do
    while entry and not is_full do
      local value, rest = entry, nil
      if is_run(entry[2]) then value, rest = first_value_of(entry) end
      bytes = bytes + size_of(value[2])
      is_full = read.small and #taken > 0 and (#taken == MOST_PIECES or bytes > MOST_BYTES)
      if not is_full then
        if value ~= entry then
          refer(value[2], 1)
          release_run(run_of(entry[2][3], 1), 1)
        end
        taken[#taken + 1], entry = value, rest
      end
    end
    if entry then put_entry(ROWS, entry) end
  end
  return taken, #taken
end
