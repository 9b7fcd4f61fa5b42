import { EventEmitter } from "node:events"
import fc from "fast-check"
import { expect, it } from "vitest"
import { message } from "../../src/postgres/protocol/messages.js"
import { Pipeline } from "../../src/postgres/protocol/Pipeline.js"
import { errorResponse, readError } from "../../src/postgres/protocol/replies.js"
import { step } from "../../src/postgres/protocol/Request.js"

const reply = (type, ...body) => message(type.charCodeAt(0), ...body)
const row = (text) => reply("D", Buffer.of(0, 1, 0, 0, 0, Buffer.byteLength(text)), text)
const ran = (...rows) => [reply("1"), reply("2"), ...rows, reply("C", "SELECT 1\0")]
const READY = reply("Z", "I")
const NOTICE = reply("N", "Mnote\0\0")
const failed = (text) => errorResponse(Object.assign(new Error(text), { code: "XX000" }))

/** Sends a cleaning step, a caller's statement and a step that reads a row. Gives all that `replies` lead to. */
const exchange = (replies, cuts = []) => {
  const socket = Object.assign(new EventEmitter(), { writable: true, write() {} })
  const seen = { received: Buffer.alloc(0), events: [] }
  const pipeline = new Pipeline(socket, {
    onUnrequested: (bytes) => seen.events.push(`unrequested ${bytes.toString("latin1", 0, 1)}`),
    onError() {},
    onCommandComplete: (tag) => seen.events.push(tag),
    onUnexpected: () => seen.events.push("unexpected")
  })
  pipeline.start(socket)
  socket.emit("data", READY)
  seen.events.length = 0
  const receive = (bytes) => (seen.received = Buffer.concat([seen.received, bytes]))
  const receiver = { onReplies: receive, onError: (_, bytes) => receive(bytes) }
  pipeline.send({
    before: [{ ...step("RESET ALL"), cleans: true }],
    payload: { protocol: "extended", messages: [], count: 1, receiver },
    after: [{ ...step("SELECT 'after'"), onRow: ([value]) => seen.events.push(value) }],
    done: (failure) => seen.events.push(failure ? `${failure.error.message}, reached: ${failure.reached}` : "done")
  })
  const bytes = Buffer.concat(replies)
  const ends = [...cuts.map((cut) => cut % bytes.length).sort((a, b) => a - b), bytes.length]
  ends.forEach((end, index) => socket.emit("data", bytes.subarray(ends[index - 1] ?? 0, end)))
  return seen
}

it("each reply reaches its owner, wherever the socket cuts the bytes", () => {
  const own = ran(row("é"), row("two"))
  const replies = [NOTICE, ...ran(row("secret")), ...own.toSpliced(3, 0, NOTICE), ...ran(row("after")), READY]
  const expected = { received: Buffer.concat(own), events: ["unrequested N", "SELECT 1", "after", "done"] }
  const property = fc.property(fc.array(fc.nat(), { maxLength: 60 }), (cuts) => {
    expect(exchange(replies, cuts)).toEqual(expected)
  })
  fc.assert(property, { seed: 20, numRuns: 300 })
})

it("the caller hears of its own error, and not of a step's", () => {
  expect(exchange([failed("in step"), READY])).toEqual({
    received: Buffer.alloc(0),
    events: ["in step, reached: false"]
  })
  expect(exchange([...ran(), failed("own"), READY])).toEqual({
    received: failed("own"),
    events: ["own, reached: true"]
  })
})

it.each([
  ["a ReadyForQuery that comes early", [...ran(), READY, ...ran(row("late")), ...ran(), READY]],
  ["a result too many", [...ran(), ...ran(), ...ran(), ...ran(row("late")), READY]],
  ["rows after an error", [failed("in step"), row("late"), READY]],
  ["a reply that no step can get", [reply("G", "\0\0\0"), ...ran(), ...ran(row("late")), ...ran(), READY]]
])("%s ends the connection, and nothing more is read", (_, replies) => {
  const { received, events } = exchange(replies)
  expect([events.at(-1), events.includes("done"), received.includes("late")]).toEqual(["unexpected", false, false])
})

it("an error that the pool writes reads back the same, without the fields that it has hidden", () => {
  const error = Object.assign(new Error("für"), { code: "22P02", position: "7", detail: "a value" })
  Object.defineProperty(error, "detail", { enumerable: false })
  expect(readError(errorResponse(error))).toMatchObject({
    message: "für",
    code: "22P02",
    position: "7",
    detail: undefined
  })
})
