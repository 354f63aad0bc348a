"""What the chat page of page.py does in the browser itself. Each string is a JavaScript function for Gradio's `js`.

Only these functions change the message box. An update from the server would arrive late, and overwrite whatever the
visitor had typed meanwhile. A box's value is `{text, files}`.
"""

# The tab's storage outlasts a reload, which is what Gradio does after a drop of the network. It holds the chat's id,
# the draft's `text` and `files`, and the question that the server has not yet taken, as `unsent`.
_HELPERS = """
    const EMPTY = {text: "", files: []};
    const UNCHANGED = {__type__: "update"};
    // A browser may deny storage to a page in a frame. The page then works, but forgets its chat on a reload.
    const recall = (key) => {
        try { return JSON.parse(sessionStorage.getItem(`oblivion.${key}`)); } catch { return null; }
    };
    const remember = (key, value) => {
        try { sessionStorage.setItem(`oblivion.${key}`, JSON.stringify(value)); } catch {}
    };
    const textArea = () => document.querySelector("#prompt textarea");
    // Gradio applies a returned value a moment later, which would erase any key pressed meanwhile. So the text is set
    // at once, and for a short while any change to it that is not the visitor's own is undone.
    const putInBox = (value) => {
        window.oblivionGuard?.abort();
        const guard = (window.oblivionGuard = new AbortController());
        let wanted = value.text;
        const restore = () => {
            if (guard.signal.aborted || textArea().value === wanted) return;
            textArea().value = wanted;
            textArea().dispatchEvent(new Event("input", {bubbles: true}));
        };
        restore();
        textArea().addEventListener("beforeinput", restore, {signal: guard.signal});
        textArea().addEventListener("input", () => { wanted = textArea().value; }, {signal: guard.signal});
        const timer = setInterval(restore, 20);
        setTimeout(() => { restore(); clearInterval(timer); guard.abort(); }, 1000);
        return value;
    };
    const join = (first, second) => ({
        text: [first.text, second.text].filter(Boolean).join("\\n"),
        files: [...first.files, ...second.files],
    });
"""


def _function(parameters: str, body: str) -> str:
    return f"({parameters}) => {{{_HELPERS}{body}}}"


# Returns the chat's id, and the box as it was before a reload.
START = _function(
    "",
    """
    const chatId = recall("id") ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
    remember("id", chatId);
    // Gradio sends no events while its connection is lost, so the text is read from the page itself.
    addEventListener("pagehide", () => remember("text", textArea().value));
    const draft = {text: recall("text") ?? "", files: recall("files") ?? []};
    const restored = join(recall("unsent") ?? EMPTY, draft);
    remember("unsent", null);
    return [chatId, restored.text || restored.files.length ? restored : UNCHANGED];
    """,
)

REMEMBER_FILES = _function("box", 'remember("files", box?.files);')

# Moves the question from the box to the outbox at once, and returns both.
SEND = _function(
    "box",
    """
    remember("unsent", box);
    const typed = textArea().value;
    const typedSince = typed.startsWith(box?.text ?? "") ? typed.slice((box?.text ?? "").length) : "";
    return [putInBox({text: typedSince.trimStart(), files: []}), box];
    """,
)

# The server empties the outbox if it takes the question. Otherwise that goes back, before anything typed since.
RETURN_UNSENT = _function(
    "box, outbox",
    """
    remember("unsent", null);
    const wasTaken = !outbox?.text && !outbox?.files?.length;
    const draft = {text: textArea().value, files: box?.files ?? []};
    return [wasTaken ? UNCHANGED : putInBox(join(outbox, draft)), EMPTY];
    """,
)

DROP_FILES = _function("box", "return putInBox({text: textArea().value, files: []});")

# On a phone the examples are a screen or two below the place where their answer appears.
SHOW_ANSWER = '() => { document.querySelector("#status").scrollIntoView(); }'
