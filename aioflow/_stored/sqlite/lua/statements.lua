-- How the commands reach SQLite. `interpreter.py` joins this part, those of the data types and
-- commands.lua, and each sees the locals of those before it.
--
-- A call into Python is slow, and slower still while another thread wants the GIL. So each data type
-- keeps a cache of what it has read, and holds its writes back until a read needs them or the
-- transaction ends. That is why a command that only writes has no reply.

-- Both take a statement and its parameters. `query` returns the cells of all rows in one list, and
-- `execute` the number of rows that it changed.
local query, execute = ...

unpack = table.unpack -- as in Redis's Lua

local commands = {}

-- Each has flush(key), flush_all(), forget(key), forget_all(), and the name of its table.
local data_types = {}

local cached_bytes = 0

local function note_cached(bytes)
  cached_bytes = cached_bytes + bytes + 100
end

-- A number in a command becomes text, as it does on Redis.
local function text(value)
  return type(value) == 'number' and string.format('%.17g', value) or value
end

local MOST_ROWS = 64
local LARGE = 16384 -- bytes. A prepared statement keeps its last parameters, so few may get these.

-- Gathers the rows of a statement that takes any number of them.
local Batch = {}
Batch.__index = Batch

-- `template` has %s in place of the rows, and `row` is one of them, with up to three parameters.
local function new_batch(template, row, separator)
  local _, width = string.gsub(row, '?', '')
  return setmetatable({template = template, row = row, separator = separator, width = width, texts = {}, cells = {}, rows = 0}, Batch)
end

function Batch:run()
  local rows, cells = self.rows, self.cells
  if rows == 0 then return end
  self.rows, self.cells = 0, {}
  if not self.texts[rows] then
    self.texts[rows] = string.format(self.template, string.rep(self.row .. self.separator, rows - 1) .. self.row)
  end
  execute(self.texts[rows], unpack(cells, 1, rows * self.width))
end

function Batch:add(bytes, first, second, third)
  if bytes > LARGE then self:run() end
  local cells, last = self.cells, self.rows * self.width
  cells[last + 1], cells[last + 2], cells[last + 3] = first, second, third
  self.rows = self.rows + 1
  if bytes > LARGE or self.rows == MOST_ROWS then self:run() end
end

function Batch:discard()
  self.rows, self.cells = 0, {}
end

-- Return a batch that deletes rows, given their keys and one more column.
local function new_deletions(table_name, column)
  return new_batch('DELETE FROM ' .. table_name .. ' WHERE %s', 'key = ? AND ' .. column .. ' = ?', ' OR ')
end
