import fc from "fast-check"
import mysql from "mysql2"
import pg from "pg"
import { describe, expect, it } from "vitest"
import { makeClassifier } from "../../src/sqltext/classify.js"
import { redact, redactMessage } from "../../src/sqltext/redact.js"

const [pgSyntax, mysqlSyntax] = ["postgres", "mysql"]
const traitsOf = (syntax, sql) => makeClassifier(syntax, ["myFn"])(sql)
const kindOf = (syntax) => (sql) => {
  const { plain, onlyReads } = traitsOf(syntax, sql)
  return !plain ? "may change the session" : onlyReads ? "read" : "write"
}

describe("what a text shows", () => {
  it.each([
    ["SELECT count(*), lower(a)::varchar(10) FROM t WHERE id IN (1, 2) AND x = 'set_config(' -- f()", "read"],
    ["WITH a AS (SELECT 1) (SELECT * FROM a) UNION (VALUES (2));", "read"],
    ["BEGIN; SET LOCAL role = x; COMMIT", "read"],
    ["SELECT $q$ '; SET x = 1 $q$, a @> b", "read"],
    ['INSERT INTO s."t" ("a") VALUES ($1) ON CONFLICT (a) DO UPDATE SET a = 1', "write"],
    ["SELECT * FROM t FOR SHARE", "write"],
    ['SELECT "myFn"(1), myfn(2)', "write"],
    ["SET ROLE x", "may change the session"],
    ["select 1;set x=1", "may change the session"],
    ["SELECT evil.count(1)", "may change the session"],
    ['SELECT "set_config" /* */ (1)', "may change the session"],
    ["INSERT INTO t SELECT f(1)", "may change the session"],
    ["SELECT 1 INTO t", "may change the session"],
    [String.raw`SELECT E'\'', f(1), ''`, "may change the session"],
    ["SELECT /* /* */ ' */ f(1) -- '", "may change the session"],
    ["SET local.tenant = '42'", "may change the session"],
    ["CALL p", "may change the session"]
  ])("PostgreSQL: %s", (sql, kind) => expect(kindOf(pgSyntax)(sql)).toBe(kind))

  it.each([
    ["SELECT @@version, 'a@b', `f(` # g()", "read"],
    ["INSERT IGNORE INTO `t` (a) VALUES (?) ON DUPLICATE KEY UPDATE a = VALUES(a)", "write"],
    ["SELECT 1--f(1)", "may change the session"],
    ["SET TRANSACTION READ ONLY", "may change the session"],
    ["BEGIN NOT ATOMIC SET autocommit = 0; END", "may change the session"]
  ])("MySQL: %s", (sql, kind) => expect(kindOf(mysqlSyntax)(sql)).toBe(kind))
})

describe("what a text does to the transaction", () => {
  it.each([
    ["postgres", "/* a /* b */ */ -- c\n ; Commit work;", "ended", true],
    ["postgres", "END", "ended", true],
    ["postgres", "PREPARE TRANSACTION 'x'", "ended", true],
    ["postgres", "PREPARE transaction AS SELECT 1", "same", false],
    ["postgres", "COMMIT PREPARED 'x'", "same", false],
    ["postgres", "COMMIT AND CHAIN", "open", true],
    ["postgres", "COMMIT AND NO CHAIN", "ended", true],
    ["postgres", "ROLLBACK WORK TO SAVEPOINT a", "same", false],
    ["postgres", "SELECT 1; BEGIN; SELECT ';COMMIT'", "open", false],
    ["postgres", String.raw`BEGIN; SELECT E'\\'; COMMIT`, "ended", false],
    ["postgres", "DO $$ BEGIN COMMIT; END $$; SELECT 1", "same", false],
    ["postgres", "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END", "unknown", false],
    ["mysql", "# why\nCOMMIT", "ended", true],
    ["mysql", "START TRANSACTION READ ONLY", "open", false],
    ["mysql", "START SLAVE", "same", false],
    ["mysql", "CREATE PROCEDURE p() BEGIN DO 1; START TRANSACTION; END", "unknown", false]
  ])("%s: %s", (syntax, sql, transaction, commits) =>
    expect(traitsOf(syntax, sql)).toMatchObject({ transaction, commits })
  )
})

describe("redaction", () => {
  it("keeps the shape of a statement", () => {
    expect(redact(`SELECT "a1", 'it''s', 1.5e3, $1\n  FROM t2 /* who */ WHERE b = $$x$$`, pgSyntax)).toBe(
      'SELECT "a1", ?, ?, $1 FROM t2 WHERE b = ?'
    )
  })

  it.each([
    ["PostgreSQL", pgSyntax, pg.escapeLiteral],
    ["MySQL", mysqlSyntax, mysql.escape]
  ])("lets no part of any escaped %s value through", (_, syntax, escape) => {
    const value = fc
      .array(fc.constantFrom("'", '"', "\\", "`", "$$", "--", "/*", "*/", "\n", " Z "))
      .map((parts) => `${parts.join("")}Z`)
    const hidden = (a, b) => !redact(`SELECT ${escape(a)} FROM t WHERE x = ${escape(b)}`, syntax).includes("Z")
    fc.assert(fc.property(value, value, hidden), { seed: 7, numRuns: 2_000 })
  })

  it.each([
    ["no such user bob@example.com, in table users", ["bob@example.com", "use"], "no such user ?, in table users"],
    [`too long: ${"abcdefghij".repeat(3)}...`, ["abcdefghij".repeat(9)], "too long: ?..."],
    ["order 7 of 77 is gone", [{ id: [7] }], "order ? of 77 is gone"]
  ])("takes the values out of: %s", (message, values, shown) =>
    expect(redactMessage(message, { text: "", values }, pgSyntax, undefined)).toBe(shown)
  )

  it("copes with a very large statement", () => {
    const sql = `INSERT INTO t VALUES ('${"x".repeat(5_000_000)}') /* ${"y".repeat(5_000_000)} */`
    expect([redact(sql, pgSyntax), kindOf(pgSyntax)(sql)]).toEqual(["INSERT INTO t VALUES (?)", "write"])
  })
})

describe("what is remembered of texts", () => {
  it("is bounded in count and in characters", () => {
    for (const [count, length] of [
      [1_000, 10],
      [120, 9_000]
    ]) {
      const classify = makeClassifier(pgSyntax, [])
      const first = classify("SELECT 1")
      expect(classify("SELECT 1")).toBe(first)
      for (let n = 0; n < count; n++) classify(`SELECT ${n}`.padEnd(length))
      expect(classify("SELECT 1")).not.toBe(first)
    }
  })

  it("keeps a text that is in use, however many others pass through", () => {
    const classify = makeClassifier(pgSyntax, [])
    const hot = classify("SELECT * FROM users")
    for (let n = 0; n < 5_000; n++) {
      classify(`SELECT ${n}`)
      if (n % 500 === 0) expect(classify("SELECT * FROM users")).toBe(hot)
    }
  })

  it("lets only a single read be a candidate for batches", () => {
    const mayBatch = (sql) => traitsOf(pgSyntax, sql).mayBatch
    const reads = [
      "SELECT count(*) FROM t WHERE a = $1;",
      "/* x */ WITH a AS (SELECT 1) TABLE a",
      "VALUES (1)",
      "SELECT mine()"
    ]
    const others = [
      "SELECT 1; SELECT 2",
      "SELECT * FROM t FOR UPDATE",
      "WITH a AS (DELETE FROM t RETURNING 1) TABLE a",
      "SELECT myFn()",
      "SHOW ALL",
      "EXPLAIN SELECT 1"
    ]
    expect([...reads, ...others].filter(mayBatch)).toEqual(reads)
  })
})
