// One program under each tracer, on the driver's own pool and on this library's.
import { execFileSync } from "node:child_process"
import { once } from "node:events"
import { createServer } from "node:http"
import { beforeAll, describe, expect, it, onTestFinished } from "vitest"
import { mariadb, postgres } from "../../test/support/databases.js"
import { useServer } from "../../test/support/live.js"
import { startProxy } from "../../test/support/proxy.js"
import { compile, runTraced, tracers } from "./traced.js"

const requests = ["a", "b", "c", "d", "e", "f"].map((name) => `request_${name}`)
const agent = createServer((request, response) => request.resume().on("end", () => response.end("{}")))

beforeAll(async () => {
  execFileSync("npm", ["ci", "--ignore-scripts", "--no-audit", "--no-fund"], { cwd: import.meta.dirname })
  await Promise.all([compile(3), compile(4), once(agent.listen(0, "127.0.0.1"), "listening")])
  return () => void agent.close()
})

const withoutIds = (answers) => JSON.stringify(answers).replace(/00-\w{32}-\w{16}-01/g, "an id")
const described = ({ name, text = "", failed }) => `${name}: ${text.replace(/^\/\*.*?\*\/ /, "")}${failed ? " ✗" : ""}`
const under = (request, spans) => spans.filter(({ parent }) => parent === request)
const statements = (spans) => spans.filter(({ text }) => text !== undefined)
const misplaced = (spans) =>
  spans.filter(({ text, parent }) => {
    const name = /\b(?:read|missing|echo)_(\w)\b/.exec(text)?.[1]
    return name !== undefined && parent !== `request_${name}`
  })

describe.each([postgres, mariadb])("$name", (db) => {
  const server = useServer(db.start, "CREATE TABLE items (id int)", "GRANT ALL ON items TO app")

  describe.each(Object.entries(tracers))("under %s", (name, tracer) => {
    const run = (program, effect = 3, url = server.url) =>
      runTraced(tracer, agent.address().port, effect, [program, url])

    it("the Promise pool gives the spans of the driver's own", async () => {
      const [theirs, ours] = [await run("driver"), await run("ours")]
      expect(statements(theirs.spans).length).toBeGreaterThanOrEqual(10 * requests.length)
      expect(withoutIds(theirs.answers).includes("traceparent")).toBe(/DBM|comments/.test(name))

      expect(withoutIds(ours.answers)).toBe(withoutIds(theirs.answers))
      // A full pool may log in once more, to ask who blocks whom.
      const isLogin = (span) => described(span).startsWith("pg.connect")
      expect(ours.spans.some(isLogin)).toBe(theirs.spans.some(isLogin))
      for (const run of [ours, theirs]) run.spans = run.spans.filter((span) => !isLogin(span))
      expect(ours.spans.map(described).sort()).toEqual(theirs.spans.map(described).sort())
      expect(misplaced(ours.spans)).toEqual([])
      // On mysql2's own pool, OpenTelemetry loses the parent of a statement that had to wait.
      if (name.startsWith("OpenTelemetry") && db === mariadb) return
      for (const request of requests)
        expect(under(request, ours.spans).map(described).sort()).toEqual(
          under(request, theirs.spans).map(described).sort()
        )
    })

    it.each([3, 4])("the pool and the SQL client of Effect %d give a span for each statement", async (effect) => {
      const { answers, spans } = await run("effect", effect)
      // On PostgreSQL, the SQL client's BEGIN is part of the message of the transaction's first statement.
      const seen = statements(spans).filter(({ text }) => !text.endsWith("BEGIN"))
      const verbs = ["COMMIT", ...Array(6).fill("SELECT"), "UPDATE", "UPDATE", "missing"]
      const verbOf = ({ text, failed }) => (failed ? /missing/ : /SELECT(?= \S+ AS read)|UPDATE|COMMIT/).exec(text)?.[0]

      expect(answers[0]).toEqual([0, 1, 2, 3, 4, 5].map((read_a) => [{ read_a }]))
      for (const request of requests) expect(under(request, seen).map(verbOf).sort()).toEqual(verbs)
      expect(seen).toHaveLength(verbs.length * requests.length)
      expect(misplaced(spans)).toEqual([])
    })

    if (db !== postgres) return

    it.each([3, 4])("on Effect %d, a read that fails in a batch leaves no span open", async (effect) => {
      const proxy = await startProxy(server.port)
      onTestFinished(proxy.close)
      const readsInWrites = []
      proxy.rewrite = (sent) => (readsInWrites.push(sent.split("a request's read").length - 1), sent)
      const { answers, spans } = await run("batched", effect, server.urlAt(proxy.port))

      expect(answers).toEqual([3, 3, "failed", 3, 3, 3])
      expect(Math.max(...readsInWrites)).toBeGreaterThan(1)
      const failures = requests.map((request) => [...new Set(under(request, spans).map(({ failed }) => failed))])
      expect(failures).toEqual([[false], [false], [true], [false], [false], [false]])
      // A read has a span for each time that it was sent.
      expect(spans.filter(({ parent }) => requests.includes(parent))).toHaveLength(
        readsInWrites.reduce((a, b) => a + b)
      )
    })
  })
})
