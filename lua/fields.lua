-- Makes a misspelt field an error. Gives each kind of table a metatable, which acts only on keys that the table lacks.
local fields = {}

-- How many insertions, deletions, replacements and swaps of neighbours turn one word into the other.
local function distance(a, b)
  local old, row = nil, {}
  for j = 0, #b do row[j] = j end
  for i = 1, #a do
    local older = old
    old, row = row, {[0] = i}
    for j = 1, #b do
      row[j] = math.min(old[j] + 1, row[j - 1] + 1, old[j - 1] + (a:byte(i) == b:byte(j) and 0 or 1))
      if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
        row[j] = math.min(row[j], older[j - 2] + 1)
      end
    end
  end
  return row[#b]
end

-- A name that holds the word, as size_bytes holds size, is near too.
local function nearest(word, names)
  local best, least = nil, math.huge
  for _, name in ipairs(names) do
    local edits = distance(word, name)
    local related = #word > 2 and (name:find(word, 1, true) or word:find(name, 1, true))
    if edits < least and (related or edits <= math.max(1, #word // 3)) then best, least = name, edits end
  end
  return best
end

-- Raises the error for a key that is not among `names`.
function fields.refuse(what, key, names)
  local word = tostring(key):sub(1, 60)
  local guess = nearest(word:lower(), names)
  local known = #names > 0 and "its fields are " .. table.concat(names, ", ") or "it has none"
  error(("%s has no field '%s'; %s"):format(what, word, guess and ("did you mean '%s'?"):format(guess) or known), 0)
end

local function guard(check)
  return {
    __index = check,
    __newindex = function(object, key, value)
      check(object, key)
      rawset(object, key, value)
    end,
  }
end

-- The metatable of a table whose fields are those that it has, and the `optional` ones, which may be nil.
function fields.record(what, optional)
  local allowed = {}
  optional = optional or {}
  for _, name in ipairs(optional) do allowed[name] = true end
  return guard(function(record, key)
    if allowed[key] or type(key) ~= "string" then return end
    local names = table.move(optional, 1, #optional, 1, {})
    for name in pairs(record) do
      if type(name) == "string" and not allowed[name] then names[#names + 1] = name end
    end
    table.sort(names)
    fields.refuse(what, key, names)
  end)
end

-- The metatable of a table that has no fields at all.
local function collection(what)
  return guard(function(_, key)
    if type(key) == "string" then error(("%s, and has no field '%s'"):format(what, key:sub(1, 60)), 0) end
  end)
end

fields.profile = fields.record("the profile", {"limit_bytes", "buffers", "modules", "results", "ticks"})
fields.buffer = fields.record("a buffer", {"module", "born", "recipe"})
fields.recipe = fields.record("a recipe")
fields.gap = fields.record("a gap", {"next_use"})
fields.module = fields.record("a module", {"parent"})
fields.tick = fields.record("a tick", {"module"})
fields.links = fields.record("profile.links", {"host", "disk"})
fields.link = fields.record("a link")
fields.figures = fields.record("the result of a search or simulation")
fields.list = collection("this is a list")
fields.under = collection("the result of offplan.under has modules as its keys")

return fields
