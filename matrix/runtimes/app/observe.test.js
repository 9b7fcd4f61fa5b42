import { writeFileSync } from "node:fs"
import { test } from "@jest/globals"
import { observe } from "./checks.js"

test("the short program", async () => writeFileSync("seen.json", JSON.stringify(await observe(process.env))), 60_000)
