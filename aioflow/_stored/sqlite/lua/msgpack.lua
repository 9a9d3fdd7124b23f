-- Redis's `cmsgpack` and `struct`, as far as the scripts use them.
--
-- As there, every string is packed as MessagePack's str, a whole number as an integer, and a table
-- as an array only if its keys are 1 to n. So `{}` is an array, and a list with a hole is a map.

local byte, char, sub, concat = string.byte, string.char, string.sub, table.concat
local frexp, ldexp, huge, next, type = math.frexp, math.ldexp, math.huge, next, type

-- Packing

local BYTES = {}
for value = 0, 255 do BYTES[value] = char(value) end

local function two_bytes(number)
  local low = number % 256
  return (number - low) / 256, low
end

local function four_bytes(number)
  local low = number % 65536
  local high = (number - low) / 65536
  local second, fourth = high % 256, low % 256
  return (high - second) / 256, second, (low - fourth) / 256, fourth
end

-- A negative number comes out in two's complement.
local function eight_bytes(tag, number)
  local low = number % 2 ^ 32
  local a, b, c, d = four_bytes((number - low) / 2 ^ 32 % 2 ^ 32)
  return char(tag, a, b, c, d, four_bytes(low))
end

local function packed_float(number)
  local size, exponent, fraction = math.abs(number), 2047, 0
  if number ~= number then
    fraction = 2 ^ 51
  elseif size < 2 ^ -1022 then
    exponent, fraction = 0, ldexp(size, 1074)
  elseif size < huge then
    local mantissa, power = frexp(size)
    exponent, fraction = power + 1022, (mantissa - 0.5) * 2 ^ 53
  end
  local low = fraction % 2 ^ 32
  local a, b, c, d = four_bytes((number < 0 and 2 ^ 31 or 0) + exponent * 2 ^ 20 + (fraction - low) / 2 ^ 32)
  return char(0xcb, a, b, c, d, four_bytes(low))
end

local function packed_number(number)
  if number % 1 ~= 0 or number >= 2 ^ 63 or number < -2 ^ 63 then return packed_float(number) end
  if number < 0 then return number >= -32 and BYTES[256 + number] or eight_bytes(0xd3, number) end
  if number < 128 then return BYTES[number] end
  if number < 256 then return char(0xcc, number) end
  if number < 65536 then return char(0xcd, two_bytes(number)) end
  if number < 2 ^ 32 then return char(0xce, four_bytes(number)) end
  return eight_bytes(0xcf, number)
end

local function long_header(tag, length)
  if length < 65536 then return char(tag, two_bytes(length)) end
  return char(tag + 1, four_bytes(length))
end

local STRING_HEADERS = {} -- by length
for length = 0, 255 do STRING_HEADERS[length] = length < 32 and char(0xa0 + length) or char(0xd9, length) end

-- Return how many keys a table has, and whether they are 1 to that number.
local function count_keys(items)
  local count, is_in_order = 0, true
  for key in next, items do
    count = count + 1
    if key ~= count then is_in_order = false end
  end
  if not is_in_order then
    for key = 1, count do
      if items[key] == nil then return count, false end
    end
  end
  return count, true
end

-- Most of a record is field names, small numbers and flags. These are looked up, not worked out.
local KNOWN = {[false] = '\194', [true] = '\195'}
for number = 0, 1023 do KNOWN[number] = packed_number(number) end
local room_for_names = 1000

local function learn_name(name)
  if room_for_names > 0 and type(name) == 'string' and #name < 32 then
    room_for_names, KNOWN[name] = room_for_names - 1, STRING_HEADERS[#name] .. name
  end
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
    parts[last] = kind == 'number' and packed_number(value) or KNOWN[value] or '\192'
    return last
  end
  local count, is_array = 0, next(value) == nil
  if value[1] ~= nil then count, is_array = count_keys(value) end
  if is_array then
    parts[last] = count < 16 and BYTES[0x90 + count] or long_header(0xdc, count)
    for i = 1, count do
      local known = KNOWN[value[i]]
      if known then last, parts[last + 1] = last + 1, known else last = write(parts, last, value[i]) end
    end
    return last
  end
  local header_at, size = last, 0
  for key, item in next, value do
    size = size + 1
    local known = KNOWN[key] or learn_name(key)
    if known then last, parts[last + 1] = last + 1, known else last = write(parts, last, key) end
    known = KNOWN[item]
    if known then last, parts[last + 1] = last + 1, known else last = write(parts, last, item) end
  end
  parts[header_at] = size < 16 and BYTES[0x80 + size] or long_header(0xde, size)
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

local function read_unsigned(data, at, size)
  local a, b, c, d = byte(data, at, at + size - 1)
  if size == 1 then return a + 0, at + 1 end
  if size == 2 then return a * 256 + b, at + 2 end
  local number = ((a * 256 + b) * 256 + c) * 256 + d
  if size == 4 then return number, at + 4 end
  return number * 2 ^ 32 + read_unsigned(data, at + 4, 4), at + 8
end

local function read_signed(data, at, size)
  if size == 8 then return read_signed(data, at, 4) * 2 ^ 32 + read_unsigned(data, at + 4, 4), at + 8 end
  local number, range = read_unsigned(data, at, size), 256 ^ size
  return number < range / 2 and number or number - range, at + size
end

local function read_float(data, at)
  local high, low = read_unsigned(data, at, 4), read_unsigned(data, at + 4, 4)
  local exponent, fraction = math.floor(high / 2 ^ 20) % 2048, high % 2 ^ 20 * 2 ^ 32 + low
  local size
  if exponent == 2047 then
    size = fraction == 0 and huge or 0 / 0
  elseif exponent == 0 then
    size = ldexp(fraction, -1074)
  else
    size = ldexp(fraction + 2 ^ 52, exponent - 1075)
  end
  return high < 2 ^ 31 and size or -size, at + 8
end

local read

local function read_array(data, at, count)
  local items = {}
  for i = 1, count do items[i], at = read(data, at) end
  return items, at
end

-- Its keys are mostly short names, and its values small numbers. Those are read in place.
local function read_map(data, at, count)
  local items, key = {}
  for _ = 1, count do
    local tag = byte(data, at)
    if tag >= 0xa0 and tag < 0xc0 then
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
  local tag, length = byte(data, at)
  if tag < 0x80 then return tag, at + 1 end
  if tag < 0x90 then return read_map(data, at + 1, tag - 0x80) end
  if tag < 0xa0 then return read_array(data, at + 1, tag - 0x90) end
  if tag < 0xc0 then return sub(data, at + 1, at + tag - 0xa0), at + tag - 0x9f end
  if tag == 0xc2 or tag == 0xc3 then return tag == 0xc3, at + 1 end
  if tag == 0xcd then
    local high, low = byte(data, at + 1, at + 2)
    return high * 256 + low, at + 3
  end
  if tag >= 0xcc and tag <= 0xcf then return read_unsigned(data, at + 1, 2 ^ (tag - 0xcc)) end
  if tag >= 0xd9 and tag <= 0xdb then
    length, at = read_unsigned(data, at + 1, 2 ^ (tag - 0xd9))
    return sub(data, at, at + length - 1), at + length
  end
  if tag >= 0xdc and tag <= 0xdf then
    length, at = read_unsigned(data, at + 1, tag % 2 == 0 and 2 or 4)
    return (tag < 0xde and read_array or read_map)(data, at, length)
  end
  if tag == 0xcb then return read_float(data, at + 1) end
  if tag == 0xc0 then return nil, at + 1 end
  if tag >= 0xe0 then return tag - 256, at + 1 end
  if tag >= 0xd0 and tag <= 0xd3 then return read_signed(data, at + 1, 2 ^ (tag - 0xd0)) end
  error('a record is not MessagePack')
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
  return BYTES[first] .. eight_bytes(second, number) .. text
end
