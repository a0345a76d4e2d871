//! Maven and Gradle.

use crate::desk::{Desk, SECRET, at_desk};
use crate::mirrors;
use crate::support::{Mock, wait_until};

/// Prints `Dep.class`.
pub const MAVEN_JOB: &str =
    "mvn -B -q -C validate; jar tf ~/.m2/repository/test/dep/1/dep-1.jar Dep";

/// Maven fetches an extension by itself, where a dependency would need plugins in the mirror.
pub fn maven_project(desk: &Desk) -> Mock {
    let dep = "<groupId>test</groupId><artifactId>dep</artifactId><version>1</version>";
    let build = format!("<build><extensions><extension>{dep}</extension></extensions></build>");
    desk.write("pom.xml", mirrors::pom("app", &build));
    mirrors::maven(desk)
}

#[test]
fn maven_resolves_from_the_mirror_in_its_settings() {
    at_desk(|desk| {
        let mirror = maven_project(desk);
        desk.beside_bare(&["--allow-connect", &mirror.target], &[], MAVEN_JOB, "Dep.class\n");
        // The first session's copy went with it, and the second found the bare run's.
        assert_eq!(mirror.received().matches("GET /test/dep/1/dep-1.jar ").count(), 2);
    });
}

#[test]
fn maven_has_no_password_for_a_mirror_that_asks_and_the_caller_is_told() {
    at_desk(|desk| {
        let mirror = maven_project(desk);
        let closed = Mock::http_with("127.0.0.1:0", |_, _| {
            (401, "text/plain\r\nWWW-Authenticate: Basic realm=\"corp\"", vec![])
        });
        let settings = desk.read("~/.m2/settings.xml").replace(&mirror.target, &closed.target);
        desk.write("~/.m2/settings.xml", settings);
        let script = "cat ~/.m2/settings.xml; mvn -B -q validate";
        let run = desk.fenced(&["--allow-connect", &closed.target], script);
        run.assert_status(1).assert_violations(&[]).assert_stdout_has("<mirrorOf>");
        run.assert_stderr_has("settings.xml was shown without its secrets");
        assert!(closed.hits() > 0);
        assert!(!run.stdout.contains(SECRET) && !closed.received().contains("Authorization"));
        desk.bare(script).assert_stdout_has(SECRET);
        assert!(closed.received().contains("Authorization: Basic"));
    });
}

#[test]
fn gradle_resolves_compiles_and_runs_with_its_properties_but_not_their_password() {
    at_desk(|desk| {
        let mirror = mirrors::maven(desk);
        let properties = format!("mirror=http://{}/\nmirrorPassword={SECRET}\n", mirror.target);
        desk.write("~/.gradle/gradle.properties", properties);
        desk.write("settings.gradle", "");
        let build = "plugins { id 'application' }
            repositories { maven { url = mirror; allowInsecureProtocol = true } }
            dependencies { implementation 'test:dep:1' }
            application { mainClass = 'App' }
            file('seen').text = findProperty('mirrorPassword') ?: 'none'";
        desk.write("build.gradle", build);
        let source = "class App { static void main() { System.out.println(Dep.answer()); } }";
        desk.write("src/main/java/App.java", source);
        let options = ["--allow-connect", &mirror.target];
        let restore = desk.save(&desk.work);
        desk.tidy(&options, &[], "gradle -q run; cat seen", "42\nnone");
        restore();
        let bare = desk.bare("gradle -q --no-daemon run; cat seen");
        bare.assert_status(0).assert_stdout(&format!("42\n{SECRET}"));
        // Even then it has a daemon, which writes in the home as it ends.
        wait_until("Gradle to end", || desk.bare("lsof -t +D ~/.gradle").stdout.is_empty());
        desk.tidy(&options, &[], "gradle -q --offline run; cat seen", "42\nnone");
    });
}
