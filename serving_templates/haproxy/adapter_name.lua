-- Sets txn.adapter to the adapter that a request names, with the precedence of api/adapter_selection.py.
--
-- HAProxy's json_query cannot do this: it gives up on a name with \/ or most \u escapes, as many clients
-- write them, and on a body that nests 20 deep. Nothing here validates; the replica does that.

local IDENTIFIER = "x-amzn-sagemaker-adapter-identifier"
local BASE_NAMES = { lmi = true, tgi = true, [os.getenv("PROXY_BASE_MODEL") or "lmi"] = true }
local BACKSLASH = ("\\"):byte()
-- In bytes. It allows for 256 characters, all escaped, and a version.
local LONGEST_NAME = 4096

-- The JSON functions take the position of a value's first character. They return nil where the text ends
-- early, as a body does that is larger than the buffer.

local function string_end(text, at)
    repeat
        at = text:find('"', at + 1, true)
        if not at then return nil end
        local before = at - 1
        while text:byte(before) == BACKSLASH do before = before - 1 end
    until (at - before) % 2 == 1
    return at
end

local function value_end(text, at)
    local first = text:sub(at, at)
    if first == '"' then return string_end(text, at) end
    if first ~= "{" and first ~= "[" then return select(2, text:find("^[%w.+-]+", at)) end
    local depth = 1
    while at and depth > 0 do
        at = text:find('[][{}"]', at + 1)
        local mark = at and text:sub(at, at)
        if mark == '"' then
            at = string_end(text, at)
        else
            depth = depth + ((mark == "{" or mark == "[") and 1 or -1)
        end
    end
    return at
end

local function unescape(escaped)
    local high
    return (escaped:gsub("\\(.)(%x?%x?%x?%x?)", function(kind, digits)
        -- The other escapes are of control characters, which no name has.
        if kind ~= "u" or #digits < 4 then return kind .. digits end
        local code = tonumber(digits, 16)
        if code >= 0xD800 and code < 0xDC00 then
            high = code
            return ""
        end
        if high and code >= 0xDC00 and code < 0xE000 then
            code = 0x10000 + (high - 0xD800) * 0x400 + code - 0xDC00
        end
        return utf8.char(code)
    end))
end

-- The string at that position, unless it is empty, too long for a name, or another kind of value.
local function name_at(text, at)
    local last = at and text:sub(at, at) == '"' and string_end(text, at)
    if last and last > at + 1 and last - at < LONGEST_NAME then return unescape(text:sub(at + 1, last - 1)) end
end

-- The position of each value of an object, by key.
local function members(text, at)
    local found = {}
    at = at and text:match('^{%s*()"', at)
    while at do
        local key, last = name_at(text, at), string_end(text, at)
        local value = last and text:match("^%s*:%s*()", last + 1)
        if key then found[key] = value end
        last = value and value_end(text, value)
        at = last and text:match('^%s*,%s*()"', last + 1)
    end
    return found
end

-- A list has one adapter for each input, and the first that is not the base stands for all.
local function first_name(text, at)
    while at do
        local name, last = name_at(text, at), value_end(text, at)
        if name then return name end
        at = last and text:match("^%s*,%s*()", last + 1)
    end
end

-- A merge goes where its first part does, whatever its weights.
local function first_part(text, at)
    local ids = members(text, at).ids
    return first_name(text, ids and text:match("^%[%s*()[^%]%s]", ids))
end

-- Of JSON lines, it reads the first. The pattern passes over a byte order mark.
local function from_body(text, endpoint)
    local body = members(text, text:match("^[\xEF\xBB\xBF%s]*()"))
    local parameters = members(text, body.parameters)
    local part = first_part(text, body.merged_adapters) or first_part(text, parameters.merged_adapters)
    if part then return part end
    local list = body.adapters and text:match("^%[%s*()[^%]%s]", body.adapters)
    if list then return first_name(text, list) end
    local model = name_at(text, body.model)
    if endpoint and (model == endpoint or model == endpoint .. "-base") then model = nil end
    return name_at(text, body.adapters) or name_at(text, parameters.adapter_id) or model
end

local function percent_decode(text)
    return (text:gsub("%%(%x%x)", function(digits) return string.char(tonumber(digits, 16)) end))
end

local function from_query(query)
    local name
    for key, value in (query:gsub("%+", " ")):gmatch("([^&=]*)=?([^&]*)") do
        if percent_decode(key) == "adapter" then name = percent_decode(value) end
    end
    return name ~= "" and name or nil
end

local function trim(text)
    return (text:match("%S.*") or ""):match("^.*%S") or ""
end

-- The last value of each header, over the `key=value` pairs of SageMaker's custom attributes.
local function read_headers(txn)
    local sent, headers = txn.http:req_get_headers(), {}
    local attributes = sent["x-amzn-sagemaker-custom-attributes"]
    for item in (attributes and attributes[#attributes] or ""):gmatch("[^;]+") do
        local key, value = item:match("^([^=]*)=(.*)")
        if key then headers[trim(key):lower()] = trim(value) end
    end
    for key, values in pairs(sent) do headers[key] = values[#values] end
    return headers
end

-- /lora/NAME is followed by one of the tokenizer's three routes, or by a route under /v1.
local POOLING_ROUTES = { embed = true, predict = true, similarity = true, classify = true, score = true, rerank = true }

local function from_path(path)
    local name, route = path:match("^/lora/(.+)/(%l+)$")
    if POOLING_ROUTES[route] then
        return (route == "score" and name:match("^(.+)/v1$")) or (route == "rerank" and name:match("^(.+)/v[12]$")) or name
    end
    return path:match("^/lora/(.+)/%a*tokenize[%a_]*$") or path:match("^/lora/(.+)/v1/")
end

local function find_name(txn)
    local headers, path = read_headers(txn), percent_decode(txn.sf:path())
    local endpoint, rest = path:match("^/endpoints/([^/]+)(/.*)")
    local component = rest and rest:match("^/inference%-components/([^/]+)/")
    if rest and rest:match("^/invocations") then component = headers["x-amzn-sagemaker-inference-component"] end
    local function unless_base(name)
        if name ~= "" and not (endpoint and name == endpoint .. "-base") then return name end
    end
    return unless_base(component)
        or unless_base(headers[IDENTIFIER])
        or from_path(path)
        or from_query(txn.sf:query())
        or from_body(txn.f:req_body() or "", endpoint)
end

-- NAME@VERSION goes where NAME does. A name may itself end like a version, so all such endings go.
local function without_versions(name)
    local own, version = name:match("^(.+)@(%x+)$")
    return own and #version >= 8 and #version <= 64 and without_versions(own) or name
end

core.register_action("find_adapter", { "http-req" }, function(txn)
    local name = find_name(txn)
    if name and #name < LONGEST_NAME and not BASE_NAMES[name] then
        txn:set_var("txn.adapter", without_versions(name))
    end
end)
