-- The parts of the policy interface that are written in Lua. Returns the function that applies --set.
local parse_size, current_profile, fields = ...

function offplan.size(text)
  local bytes, problem = parse_size(text)
  return bytes or error(problem, 2)
end

-- A star stands for anything but a dot.
local function to_lua_pattern(glob)
  return "^" .. glob:gsub("%p", function(mark) return mark == "*" and "[^.]*" or "%" .. mark end) .. "$"
end

function offplan.under(globs)
  local modules, chosen, under = current_profile().modules, {}, {}
  for _, glob in ipairs(type(globs) == "string" and {globs} or globs) do
    local pattern, found = to_lua_pattern(glob), false
    for _, module in ipairs(modules) do
      if module.name:find(pattern) or module.class_name:find(pattern) then
        chosen[module], found = module, true
      end
    end
    if not found then
      error(("no module's name or class matches '%s'; `offprof report` lists the modules"):format(glob), 2)
    end
  end
  for _, module in ipairs(modules) do
    under[module] = under[module.parent] or chosen[module]
  end
  return setmetatable(under, fields.under)
end

setmetatable(offplan, fields.record("offplan"))

-- By the type of an option's default: how to read a value, and what to say of one that cannot be read.
local readers = {
  boolean = {"true or false", function(text) return ({["true"] = true, ["false"] = false})[text:lower()] end},
  integer = {"a whole number or a size such as 2GiB", function(text)
    if tonumber(text) then return math.tointeger(tonumber(text)) end
    return (parse_size(text))
  end},
  float = {"a number", function(text) return tonumber(text) and tonumber(text) + 0.0 end},
  string = {"text", function(text) return text end},
  table = {"a list", function(text)
    local list = {}
    for item in text:gmatch("[^,%s]+") do
      list[#list + 1] = item
    end
    return list
  end},
}

-- A table of decisions would be lost without a word.
local function checked(plan)
  return function(profile, options)
    local result = plan(profile, options)
    if type(result) == "table" and getmetatable(result) ~= fields.figures and next(result) ~= nil then
      error(("`plan` returns the field '%s', which nothing reads; decide with offplan.offload and the like")
        :format(next(result)), 0)
    end
  end
end

-- Returns the options, the plan's label and the function that plans; or nil and what is wrong with the call.
return function(policy, name, settings)
  for key in pairs(type(policy) == "table" and policy or {}) do
    if key ~= "plan" and key ~= "options" then
      fields.refuse("the table that the policy returns", key, {"options", "plan"})
    end
  end
  if type(policy) ~= "table" or type(policy.plan) ~= "function" or type(policy.options or {}) ~= "table" then
    error("a policy must return a table with a function `plan` and, if it has any, a table `options`", 0)
  end
  local options, keys, reader_of, given = {}, {}, {}, {}
  for key, default in pairs(policy.options or {}) do
    reader_of[key] = type(key) == "string" and readers[math.type(default) or type(default)]
      or error(("option '%s' needs a name and a boolean, number, string or list as its default"):format(key), 0)
    options[key], keys[#keys + 1] = default, key
  end
  for _, setting in ipairs(settings) do
    local key, text = setting:match("^([^=]+)=(.*)$")
    if not key then
      return nil, ("--set takes KEY=VALUE, not '%s'"):format(setting)
    elseif not reader_of[key] then
      local known = #keys > 0 and "its options are " .. table.concat(keys, ", ") or "it has none"
      return nil, ("the policy %s has no option '%s'; %s"):format(name, key, known)
    end
    options[key], given[key] = reader_of[key][2](text), setting
    if options[key] == nil then
      return nil, ("--set %s takes %s, not '%s'"):format(key, reader_of[key][1], text)
    end
  end
  local label = name
  for _, setting in pairs(given) do
    label = label .. " " .. setting
  end
  setmetatable(options, fields.record("`options`", keys))
  return options, utf8.len(label) and label or (label:gsub("[\128-\255]", "?")), checked(policy.plan)
end
