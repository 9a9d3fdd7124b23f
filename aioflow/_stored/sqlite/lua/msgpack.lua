-- Redis's `cmsgpack` and `struct`, as far as the scripts use them.
--
-- As there, every string is packed as MessagePack's str, a whole number as an integer, and a table
-- as an array only if its keys are 1 to n. So `{}` is an array, and a list with a hole is a map.

local byte, char, sub, concat = string.byte, string.char, string.sub, table.concat
local to_bytes, from_bytes, tointeger = string.pack, string.unpack, math.tointeger
local next, type = next, type

-- Packing

local function packed_number(number)
  local whole = tointeger(number)
  if not whole then return to_bytes('>Bd', 0xcb, number) end
  if whole < -32 then return to_bytes('>Bi8', 0xd3, whole) end
  if whole < 128 then return char(whole & 0xff) end
  if whole < 1 << 16 then return to_bytes('>BI2', 0xcd, whole) end
  if whole < 1 << 32 then return to_bytes('>BI4', 0xce, whole) end
  return to_bytes('>BI8', 0xcf, whole)
end

local function long_header(tag, length)
  return length < 1 << 16 and to_bytes('>BI2', tag, length) or to_bytes('>BI4', tag + 1, length)
end

-- Most of a record is field names, small numbers, flags and headers. These are looked up.
local STRING_HEADERS, ARRAY_HEADERS, MAP_HEADERS = {}, {}, {}
for length = 0, 255 do
  STRING_HEADERS[length] = length < 32 and char(0xa0 + length) or char(0xd9, length)
  ARRAY_HEADERS[length] = length < 16 and char(0x90 + length) or long_header(0xdc, length)
  MAP_HEADERS[length] = length < 16 and char(0x80 + length) or long_header(0xde, length)
end
local KNOWN = {[false] = '\xc2', [true] = '\xc3'}
for number = 0, 1023 do KNOWN[number] = packed_number(number) end
local room_for_names = 1000

local function learn_name(name)
  if room_for_names > 0 and type(name) == 'string' and #name < 32 then
    room_for_names, KNOWN[name] = room_for_names - 1, STRING_HEADERS[#name] .. name
  end
end

-- Return n if a table's keys are 1 to n.
local function array_length(items)
  if items[1] == nil then return next(items) == nil and 0 end
  local count = 0
  for _ in next, items do count = count + 1 end
  for key = 2, count do
    if items[key] == nil then return false end
  end
  return count
end

-- Add a value to the `last` parts so far, and return how many there are then.
local function write(parts, last, value)
  local kind = type(value)
  if kind == 'string' then
    parts[last + 1], parts[last + 2] = STRING_HEADERS[#value] or long_header(0xda, #value), value
    return last + 2
  end
  last = last + 1
  if kind ~= 'table' then
    parts[last] = KNOWN[value] or kind == 'number' and packed_number(value) or '\xc0'
    return last
  end
  local header_at, length = last, array_length(value)
  if length then
    parts[header_at] = ARRAY_HEADERS[length] or long_header(0xdc, length)
    for i = 1, length do last = write(parts, last, value[i]) end
    return last
  end
  length = 0
  parts[header_at] = ''
  for key, item in next, value do
    local known_key, known_item = KNOWN[key] or learn_name(key), KNOWN[item]
    if known_key then last, parts[last + 1] = last + 1, known_key else last = write(parts, last, key) end
    if known_item then last, parts[last + 1] = last + 1, known_item else last = write(parts, last, item) end
    length = length + 1
  end
  parts[header_at] = MAP_HEADERS[length] or long_header(0xde, length)
  return last
end

local spare_parts = {} -- growing a new list costs more than filling it

local function pack(value)
  local parts = spare_parts
  local last = write(parts, 0, value)
  if last > 1000 then spare_parts = {} end
  return concat(parts, '', 1, last)
end

-- Unpacking. Each function takes the data and a position, and returns a value and the next position.

local FORMATS = { -- by tag, for `string.unpack`
  [0xcb] = '>d',
  [0xcc] = 'B', [0xcd] = '>I2', [0xce] = '>I4', [0xcf] = '>I8',
  [0xd0] = 'b', [0xd1] = '>i2', [0xd2] = '>i4', [0xd3] = '>i8',
  [0xd9] = 's1', [0xda] = '>s2', [0xdb] = '>s4',
}

local read

local function read_array(data, count, at)
  local items = {}
  for i = 1, count do items[i], at = read(data, at) end
  return items, at
end

-- Its keys are mostly short names, and its values small numbers. Those are read in place.
local function read_map(data, count, at)
  local items, key = {}, nil
  for _ = 1, count do
    local tag = byte(data, at)
    if tag & 0xe0 == 0xa0 then
      key, at = sub(data, at + 1, at + tag - 0xa0), at + tag - 0x9f
    else
      key, at = read(data, at)
    end
    tag = byte(data, at)
    if tag < 0x80 then items[key], at = tag, at + 1 else items[key], at = read(data, at) end
  end
  return items, at
end

function read(data, at)
  local tag = byte(data, at)
  if tag < 0x80 then return tag, at + 1 end
  if tag < 0x90 then return read_map(data, tag - 0x80, at + 1) end
  if tag < 0xa0 then return read_array(data, tag - 0x90, at + 1) end
  if tag < 0xc0 then return sub(data, at + 1, at + tag - 0xa0), at + tag - 0x9f end
  if FORMATS[tag] then return from_bytes(FORMATS[tag], data, at + 1) end
  if tag == 0xc2 or tag == 0xc3 then return tag == 0xc3, at + 1 end
  if tag == 0xc0 then return nil, at + 1 end
  if tag >= 0xe0 then return tag - 256, at + 1 end
  assert(tag >= 0xdc, 'a record is not MessagePack')
  local read_items = tag < 0xde and read_array or read_map
  return read_items(data, from_bytes(tag % 2 == 0 and '>I2' or '>I4', data, at + 1))
end

-- Return every value from a position on.
local function unpack_from(data, at)
  local value, after = read(data, at or 1)
  if after <= #data then return value, unpack_from(data, after) end
  assert(after == #data + 1, 'a record is cut short')
  return value
end

cmsgpack = {pack = pack, unpack = unpack_from}

struct = {}

function struct.pack(format, first, second, number, text)
  assert(format == '>BBI8c0', 'struct.pack has only one format here')
  return to_bytes('>BBI8', first, second, number) .. text
end
