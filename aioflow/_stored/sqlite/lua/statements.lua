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

local function size_of_row(name, value)
  return #name + (type(value) == 'string' and #value or 0)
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

-- Declare a data type whose rows are a key, a name and a value, in the columns that are given.
-- Return three functions:
--   entry_at(key)              what the cache has for a key, which `new_entry` makes at first
--   change(key, name, value)   hold back a new value for a row, or false to delete it
--   flush(key)                 write what was held back for a key
local function new_data_type(table_name, name_column, value_column, new_entry)
  local upserts = new_batch(
    string.format('INSERT INTO %s VALUES %%s ON CONFLICT (key, %s) DO UPDATE SET %s = excluded.%s',
      table_name, name_column, value_column, value_column),
    '(?, ?, ?)', ', ')
  local deletions = new_batch('DELETE FROM ' .. table_name .. ' WHERE %s', 'key = ? AND ' .. name_column .. ' = ?', ' OR ')
  local entries, unwritten = {}, {} -- both by key
  local data_type = {name = table_name}

  local function entry_at(key)
    local entry = entries[key]
    if not entry then
      entry = new_entry()
      entries[key] = entry
      note_cached(#key)
    end
    return entry
  end

  local function change(key, name, value)
    unwritten[key] = unwritten[key] or {}
    unwritten[key][name] = value
    note_cached(size_of_row(name, value))
  end

  local function write(changes_by_key)
    for key, changes in pairs(changes_by_key) do
      for name, value in pairs(changes) do
        if value then upserts:add(size_of_row(name, value), key, name, value) else deletions:add(#name, key, name) end
      end
    end
    deletions:run()
    upserts:run()
  end

  function data_type.flush(key)
    if unwritten[key] then write({[key] = unwritten[key]}) end
    unwritten[key] = nil
  end

  function data_type.flush_all()
    write(unwritten)
    unwritten = {}
  end

  function data_type.forget(key)
    entries[key], unwritten[key] = nil, nil
  end

  function data_type.forget_all()
    entries, unwritten = {}, {}
    upserts:discard()
    deletions:discard()
  end

  table.insert(data_types, data_type)
  return entry_at, change, data_type.flush
end
